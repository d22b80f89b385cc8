package dialect

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gorm-applock/applock/internal/engine/mysql"
	"github.com/gorm-applock/applock/internal/engine/postgres"
	"github.com/gorm-applock/applock/internal/engine/sqlserver"
	"github.com/gorm-applock/applock/internal/lock"
)

func TestNameFormatsNeverChange(t *testing.T) {
	invoice := lock.Key{Name: "invoice:481", Principal: lock.Public}
	assert.Equal(t, int64(-434184930257367911), postgres.Key(invoice))
	assert.Equal(t, postgres.Key(lock.Key{Name: "dbo\x00invoice:481", Principal: lock.Public}), postgres.Key(lock.Key{Name: "invoice:481", Principal: "dbo"}))
	assert.Regexp(t, "^d06d73739ced6367[0-9a-f]{48}$", mysql.Name("billing", invoice))
	assert.Regexp(t, "^a{167}.{69}EOZLIUZA7esDBNmmQ==$", sqlserver.Name(strings.Repeat("a", 256)))
	assert.Equal(t, strings.Repeat("é", 255), sqlserver.Name(strings.Repeat("é", 255)))
	assert.Regexp(t, "^🔒{83}\uFFFD.{86}==$", sqlserver.Name(strings.Repeat("🔒", 128)))
}
