package postgres

import (
	"errors"
	"io"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
)

type pgError string

func (e pgError) Error() string    { return "ERROR " + string(e) }
func (e pgError) SQLState() string { return string(e) }

func TestPostgresCommitErrors(t *testing.T) {
	for err, refused := range map[error]bool{
		pgx.ErrTxCommitRollback: true,
		errors.New("pq: Could not complete operation in a failed transaction"): true, // lib/pq up to 1.10
		errors.New("pq: could not complete operation in a failed transaction"): true,
		pgError("40001"):    true,
		pgError("23503"):    true,
		pgError("57P01"):    false,
		io.ErrUnexpectedEOF: false,
	} {
		assert.Equal(t, refused, new(Engine).CommitRefused(err), err)
	}
}
