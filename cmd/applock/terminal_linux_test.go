package main

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// console is a person at a terminal in which bash runs a script.
type console struct {
	operator
	pty    *os.File
	unread string
}

// atTerminal runs a script in which $run stands for "applock run job --".
func (o operator) atTerminal(script string) *console {
	pty, err := os.OpenFile("/dev/ptmx", os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(o, err)
	raw, err := pty.SyscallConn() // Fd would turn deadlines off
	require.NoError(o, err)
	var number uint32
	require.NoError(o, raw.Control(func(fd uintptr) {
		require.NoError(o, unix.IoctlSetPointerInt(int(fd), unix.TIOCSPTLCK, 0))
		number, err = unix.IoctlGetUint32(int(fd), unix.TIOCGPTN)
		require.NoError(o, err)
	}))
	tty, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|syscall.O_NOCTTY, 0)
	require.NoError(o, err)
	defer func() { _ = tty.Close() }()

	cmd := o.command()
	cmd.Path, cmd.Args, cmd.Env = "/bin/bash", []string{"bash", "-c", script}, append(cmd.Env, "run="+binary+" run job --")
	cmd.Stdin, cmd.Stdout, cmd.Stderr = tty, tty, tty
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(o, cmd.Start())
	o.Cleanup(func() {
		_ = pty.Close()
		_ = cmd.Wait()
	})
	require.NoError(o, pty.SetReadDeadline(time.Now().Add(patience)))
	return &console{operator: o, pty: pty}
}

// answer waits for a prompt, and types.
func (c *console) answer(prompt, keys string) {
	for buffer := make([]byte, 1024); !strings.Contains(c.unread, prompt); {
		n, err := c.pty.Read(buffer)
		require.NoError(c, err, "no %q in %q", prompt, c.unread)
		c.unread += string(buffer[:n])
	}
	_, c.unread, _ = strings.Cut(c.unread, prompt)
	if keys != "" {
		_, err := c.pty.WriteString(keys)
		require.NoError(c, err)
	}
}

const asks = `sh -c 'stty -echo </dev/tty; echo password: >/dev/tty; read p </dev/tty; stty echo </dev/tty; echo "got $p"'`

func TestCommandCanAskAtTheTerminal(t *testing.T) {
	for name, line := range map[string]string{
		"alone":               `$run ` + asks,
		"with piped input":    `echo rows | $run ` + asks,
		"with piped output":   `$run ` + asks + ` | cat`,
		"with no stream left": `echo "$($run ` + asks + ` </dev/null 2>&1)"`,
	} {
		for _, jobControl := range []string{"set -m", "set +m"} {
			t.Run(name+", "+jobControl, func(t *testing.T) {
				c := onPostgres(t).atTerminal(jobControl + "; " + line + `; echo next:; read n; echo "then $n"`)
				c.answer("password:", "secret\n")
				c.answer("got secret", "")
				c.answer("next:", "more\n")
				c.answer("then more", "")
			})
		}
	}
}

func TestPagerAfterRunCanReadTheTerminal(t *testing.T) {
	// The command asks first, and then runs until the pager has gone.
	c := onPostgres(t).atTerminal(`set -m; $run sh -c 'echo first: >&2; read a; while echo $a; do sleep 0.05; done' |
		sh -c 'read a; echo more:; read key </dev/tty; echo "got $a $key"'; echo over`)
	c.answer("first:", "a\n")
	c.answer("more:", "q\n")
	c.answer("got a q", "")
	c.answer("over", "")
}

func TestCommandInTheBackgroundGetsTheTerminalAfterFg(t *testing.T) {
	c := onPostgres(t).atTerminal(`set -m; $run ` + asks + ` & read; fg >/dev/null`)
	c.answer("bring it to the foreground", "\n")
	c.answer("password:", "secret\n")
	c.answer("got secret", "")
}

func TestCtrlCEndsTheScriptToo(t *testing.T) {
	for name, redirection := range map[string]string{"alone": "", "with other input": "</dev/null"} {
		t.Run(name, func(t *testing.T) {
			c := onPostgres(t).atTerminal(`trap 'echo "over, $went."' EXIT; went=stopped; $run bash -c 'echo ready; exec sleep 50' ` + redirection + `; went=on`)
			c.answer("ready", "\x03")
			c.answer("over, stopped.", "")
			assert.NoError(t, c.try("job"))
		})
	}
}
