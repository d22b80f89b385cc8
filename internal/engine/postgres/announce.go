package postgres

import (
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/gorm-applock/applock/internal/engine"
	"github.com/gorm-applock/applock/internal/lock"
)

// Names are announced in application_name, as "@{name}@{name} program", for one transaction.
// A name that cannot be checked against its key, because it is cut short or has another principal,
// is followed by "~" and 32 bits of the key.

const pgNameLimit = 63

// pgAnnouncement is the entry for one name.
func pgAnnouncement(key lock.Key) string {
	const room, tagSize = pgNameLimit - len("@{}"), len("~00000000")
	var text []byte
	beforeTag := 0
	for _, r := range key.Name {
		if len(text) > room {
			break
		} else if r > ' ' && r < 0x7f && !strings.ContainsRune(`%~{}\`, r) {
			text = append(text, byte(r))
		} else {
			for _, b := range utf8.AppendRune(nil, r) {
				text = fmt.Appendf(text, "%%%02X", b)
			}
		}
		if len(text) <= room-tagSize {
			beforeTag = len(text)
		}
	}
	if len(text) > room || key.Principal != lock.Public {
		text = fmt.Appendf(text[:beforeTag], "~%08x", uint32(Key(key)))
	}
	return "@{" + string(text) + "}"
}

// pgAnnouncements are the entries that fit.
func pgAnnouncements(keys []lock.Key) string {
	var all string
	for _, key := range keys[:min(len(keys), 2*engine.MaxAnnounced)] {
		if entry := pgAnnouncement(key); len(all)+len(entry) <= pgNameLimit && !strings.Contains(all, entry) {
			all += entry
		}
	}
	return all
}

// pgSetAnnounced is the call that shows a text. The first of a transaction saves the program's own
// name, of which little may be left.
func pgSetAnnounced(text string) string {
	return fmt.Sprintf("set_config('application_name', rtrim(left(concat(%s, coalesce(nullif(current_setting('applock.program', true), ''), "+
		"set_config('applock.program', ' ' || current_setting('application_name'), true))), %d)), true)", text, pgNameLimit)
}

// pgAnnounce is the statement, if any is needed, that shows the connection's names and r's.
func pgAnnounce(c engine.Conn, r engine.Request) string {
	if c.Shown == nil || !r.Announce && !c.Shown.Announces {
		return ""
	}
	c.Shown.Announces = true
	keys := c.Shown.Names
	if r.Announce && r.Owner == engine.Session { // a try must not push out the names that are held
		keys = slices.Concat(keys, lock.Keys(r.Locks))
	} else if r.Announce {
		keys = slices.Concat(lock.Keys(r.Locks), keys)
	}
	return "SELECT " + pgSetAnnounced(fmt.Sprintf("encode(decode('%x', 'hex'), 'escape')", pgAnnouncements(keys))) + "; "
}

var pgAnnounced = regexp.MustCompile(`^@\{([^~}]*)(?:~([0-9a-f]{8}))?\} ?`)

// pgReadAnnouncements takes the entries out of each Program, and gives their names to all sessions of those locks.
func pgReadAnnouncements(sessions []engine.SessionInfo) {
	whole, tagged := map[string]string{}, map[string]string{}
	for i := range sessions {
		s := &sessions[i]
		for entry := pgAnnounced.FindStringSubmatch(s.Program); entry != nil; entry = pgAnnounced.FindStringSubmatch(s.Program) {
			s.Program = s.Program[len(entry[0]):]
			name, _ := url.PathUnescape(entry[1])
			if key, err := strconv.ParseInt(s.Key, 10, 64); entry[2] == "" {
				whole[strconv.FormatInt(Key(lock.Key{Name: name, Principal: lock.Public}), 10)] = name
			} else if err == nil && entry[2] == fmt.Sprintf("%08x", uint32(key)) {
				tagged[s.Key] = name
			}
		}
	}
	for i := range sessions {
		if s := &sessions[i]; whole[s.Key] != "" {
			s.Name = whole[s.Key]
		} else {
			s.Name, s.Inexact = tagged[s.Key], tagged[s.Key] != ""
		}
	}
}
