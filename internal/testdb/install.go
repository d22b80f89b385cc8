package testdb

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

// install gives the process the folder "data" as a program makes it. That takes far longer than to
// start the server, so the result is cached for each build of the program and its arguments.
func (p *process) install(name string, args ...string) error {
	cmd, err := p.prepare(name)
	if err != nil {
		return err
	}
	program, err := os.Stat(cmd.Path)
	if err != nil {
		return err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return err
	}
	key := sha256.Sum256(fmt.Append(nil, cmd.Path, program.Size(), program.ModTime().UnixNano(), args))
	cached, data := filepath.Join(cache, "applock-testdb", fmt.Sprintf("%s-%x", name, key[:8])), p.path("data")
	if _, err := os.Stat(cached); err != nil {
		if err := p.run(name, args...); err != nil {
			return err
		}
		return publish(data, cached)
	}
	if err := os.CopyFS(data, os.DirFS(cached)); err != nil {
		return err
	}
	if err := os.Chmod(data, 0o700); err != nil { // PostgreSQL insists
		return err
	}
	return filepath.WalkDir(data, func(path string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return handOver(path)
	})
}

// publish copies a folder so that other processes see all of it or nothing.
func publish(from, to string) error {
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	draft, err := os.MkdirTemp(filepath.Dir(to), "draft-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(draft) }()
	if err := os.CopyFS(draft, os.DirFS(from)); err != nil {
		return err
	}
	_ = os.Rename(draft, to) // it fails if another process was first
	return nil
}
