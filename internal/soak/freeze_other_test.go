//go:build !unix

package soak_test

func (p *process) freeze() (thaw func()) {
	p.t.Skip("this system has no SIGSTOP")
	return nil
}
