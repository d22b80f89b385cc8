package acquire

var kept stack

// CaptureStack does for the benchmark what a holder does at its first grant.
func CaptureStack() { kept.capture() }
