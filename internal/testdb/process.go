package testdb

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"time"
)

// process is a server with a temporary folder and a free loopback port.
type process struct {
	dir, port string
	command   []string

	running *exec.Cmd
	exited  chan struct{}
}

func freePort() (string, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	return portOf(listener), listener.Close()
}

func portOf(listener net.Listener) string {
	_, port, _ := net.SplitHostPort(listener.Addr().String())
	return port
}

func newProcess() (*process, error) {
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "applock-testdb-")
	if err != nil {
		return nil, err
	}
	return &process{dir: dir, port: port}, handOver(dir)
}

func (p *process) path(name string) string { return filepath.Join(p.dir, name) }

func (p *process) address() string { return "127.0.0.1:" + p.port }

// prepare finds a program on the path or where Debian keeps it.
func (p *process) prepare(name string, args ...string) (*exec.Cmd, error) {
	postgres, _ := filepath.Glob("/usr/lib/postgresql/*/bin/" + name)
	slices.Reverse(postgres)
	for _, candidate := range append([]string{name, "/usr/sbin/" + name}, postgres...) {
		if path, err := exec.LookPath(candidate); err == nil {
			cmd := exec.Command(path, args...)
			cmd.Dir, cmd.SysProcAttr = p.dir, serverAttributes(name)
			return cmd, nil
		}
	}
	return nil, fmt.Errorf("%w: %s is not installed", errAbsent, name)
}

func (p *process) run(name string, args ...string) error {
	cmd, err := p.prepare(name, args...)
	if err != nil {
		return err
	}
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", name, err, output)
	}
	return nil
}

// start returns once ready does. After a crash the server may refuse to start until the
// last of its old children has gone, so an exit is tried again.
func (p *process) start(ready func() error) (err error) {
	for deadline := time.Now().Add(startTimeout); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		select {
		case <-p.exited:
			p.running = nil
		default:
		}
		if p.running == nil {
			if err := p.spawn(); err != nil {
				return err
			}
		}
		if err = ready(); err == nil {
			return nil
		}
	}
	output, _ := os.ReadFile(p.path("log"))
	return fmt.Errorf("%s did not start: %w\n%s", p.command[0], err, output)
}

func (p *process) spawn() error {
	cmd, err := p.prepare(p.command[0], p.command[1:]...)
	if err != nil {
		return err
	}
	log, err := os.Create(p.path("log"))
	if err != nil {
		return err
	}
	defer func() { _ = log.Close() }()
	cmd.Stdout, cmd.Stderr = log, log
	started, exited := make(chan error), make(chan struct{})
	go func() {
		// Linux signals the child when the thread that started it ends, so keep the thread.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		defer close(exited)
		started <- cmd.Start()
		_ = cmd.Wait()
	}()
	if err := <-started; err != nil {
		return err
	}
	p.running, p.exited = cmd, exited
	return nil
}

// crash stops the server with no clean shutdown.
func (p *process) crash() {
	if p.running != nil {
		_ = p.running.Process.Signal(crashSignal(p.command[0]))
		<-p.exited
		p.running = nil
	}
}

func (p *process) remove() {
	p.crash()
	_ = os.RemoveAll(p.dir)
}
