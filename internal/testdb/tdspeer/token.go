package tdspeer

import (
	"encoding/binary"
	"fmt"
	"slices"
	"unicode/utf16"
)

const (
	tokenError       = 0xaa
	tokenReturnValue = 0xac
	tokenLoginAck    = 0xad
	tokenEnvChange   = 0xe3
	tokenDone        = 0xfd
)

type doneStatus uint16

const (
	doneError       doneStatus = 0x02
	doneCount       doneStatus = 0x10
	doneAttention   doneStatus = 0x20
	doneServerError doneStatus = 0x100
)

// preloginResponse has one option, which declines encryption.
func preloginResponse() []byte {
	const encryption, offset, length, terminator, notSupported = 1, 6, 1, 0xff, 2
	return []byte{encryption, 0, offset, 0, length, terminator, notSupported}
}

func loginAck() []byte {
	const transactSQL = 1
	tds74, serverVersion := []byte{0x74, 0, 0, 4}, []byte{16, 0, 0, 0}
	return sizedToken(tokenLoginAck, []byte{transactSQL}, tds74, text(1, "tdspeer"), serverVersion)
}

func done(status doneStatus, rows int) []byte {
	command := integer(2, 0)
	return slices.Concat([]byte{tokenDone}, integer(2, int(status)), command, integer(8, rows))
}

// transactionChange gives the transaction's descriptor as the new value at its start, and
// as the old value at its end.
func transactionChange(kind Kind) []byte {
	change := []byte{map[Kind]byte{Begin: 8, Commit: 9, Rollback: 10}[kind]}
	descriptor, none := append([]byte{8}, integer(8, 1)...), []byte{0}
	if kind == Begin {
		return sizedToken(tokenEnvChange, change, descriptor, none)
	}
	return sizedToken(tokenEnvChange, change, none, descriptor)
}

func raisedError(number int32) []byte {
	const state, severity = 1, 16
	server, procedure, line := text(1, "tdspeer"), text(1, ""), integer(4, 1)
	return sizedToken(tokenError, integer(4, int(number)), []byte{state, severity},
		text(2, fmt.Sprintf("scripted error %d", number)), server, procedure, line)
}

func returnValue(name string, value any) ([]byte, error) {
	const outputParameter = 1
	ordinal, userType, flags := integer(2, 0), integer(4, 0), integer(2, 0)
	head := slices.Concat([]byte{tokenReturnValue}, ordinal, text(1, "@"+name), []byte{outputParameter}, userType, flags)
	switch value := value.(type) {
	case nil:
		return append(head, typeInt, 8, 0), nil
	case int:
		return slices.Concat(head, []byte{typeInt, 8, 8}, integer(8, value)), nil
	case string:
		const declaredSize = 8000
		data := toUTF16(value)
		if len(data) > declaredSize {
			return nil, fmt.Errorf("the text exceeds nvarchar(%d)", declaredSize/2)
		}
		return slices.Concat(head, []byte{typeNVarChar}, integer(2, declaredSize), make([]byte, collationSize), integer(2, len(data)), data), nil
	default:
		return nil, fmt.Errorf("%T is not int, string or nil", value)
	}
}

func sizedToken(token byte, fields ...[]byte) []byte {
	body := slices.Concat(fields...)
	return slices.Concat([]byte{token}, integer(2, len(body)), body)
}

func integer(size, value int) []byte {
	return binary.LittleEndian.AppendUint64(nil, uint64(value))[:size]
}

// text puts the number of UTF-16 units in front, in so many bytes.
func text(lengthSize int, s string) []byte {
	data := toUTF16(s)
	return slices.Concat(integer(lengthSize, len(data)/2), data)
}

func toUTF16(s string) (data []byte) {
	for _, unit := range utf16.Encode([]rune(s)) {
		data = binary.LittleEndian.AppendUint16(data, unit)
	}
	return data
}
