package testdb

import "bytes"

// The drivers write a small request in one piece, so the proxy recognises requests by their
// first bytes and need not follow each protocol's framing.

// withoutUnanswered skips leading COM_STMT_CLOSE packets, to which MySQL sends no reply.
func withoutUnanswered(e Engine, data []byte) []byte {
	const closeStatement, size = "\x05\x00\x00\x00\x19", 9
	for e == MySQL && len(data) >= size && bytes.HasPrefix(data, []byte(closeStatement)) {
		data = data[size:]
	}
	return data
}

func isCommit(e Engine, request []byte) bool {
	switch e {
	case Postgres:
		return bytes.EqualFold(request, []byte("Q\x00\x00\x00\x0bCOMMIT\x00")) || bytes.HasSuffix(request, []byte("SELECT; COMMIT\x00"))
	case MySQL:
		return bytes.EqualFold(request, []byte("\x07\x00\x00\x00\x03COMMIT")) || bytes.Contains(request, []byte("COMMIT; SELECT 1 FROM DUAL"))
	default:
		// A transaction manager request, whose type follows the packet's and the request's headers.
		const transactionManager, typeOffset, commit = 14, 8 + 22, 7
		return len(request) > typeOffset && request[0] == transactionManager && request[typeOffset] == commit
	}
}
