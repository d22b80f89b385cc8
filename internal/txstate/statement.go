package txstate

import "regexp"

// comments may come before a statement. MySQL runs the text of one that starts with "!".
const comments = `(?i)^(?:\s|/\*M?!\d*|/\*(?:[^*]|\*+[^*/])*\*+/|(?:--|#)[^\n]*\n)*`

var (
	// endsSQL matches MySQL's statements that end the open transaction, and keepsSQL those among them that do not.
	endsSQL = regexp.MustCompile(comments + `(?:create|alter|drop|rename|truncate|grant|revoke|lock\s+tables?|(?:analyze|optimize|repair)\s+table|` +
		`commit|rollback|begin|start\s+transaction)\b`)
	keepsSQL = regexp.MustCompile(comments + `(?:(?:create(?:\s+or\s+replace)?|drop)\s+temporary|rollback(?:\s+work)?\s+to|begin\s+not\s+atomic)\b`)

	// writeSQL matches statements that lock whatever they read, and so start no snapshot, unless through a
	// trigger or a stored function.
	writeSQL = regexp.MustCompile(comments + `(?:(?:insert|update|delete|replace|savepoint|release|rollback)\b|set\s+(?:@|names|session|local|\w+\s*=))`)

	// savepointSQL matches every engine's way to set, release and roll back to a savepoint. GORM's
	// nested Transaction has no hook, so its SQL is all that the plugin sees of it.
	savepointSQL = regexp.MustCompile(comments + `(savepoint|save|release|rollback)\b` +
		`(?:\s+(?:work|transaction|tran)\b)?(?:\s+to\b)?(?:\s+savepoint\b)?\s*["'\[\x60]?([^\s;"'\]\x60]*)`)
)
