package main

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"time"
)

// epoch stands for every time, in archives and in the image.
var epoch = time.Unix(0, 0).UTC()

// A tree holds an archive's entries by path. Nothing in it comes from the
// build machine's clock, users or umask.
type tree map[string]entry

type entry struct {
	kind  byte
	mode  int64
	owner int
	link  string
	data  []byte
}

func file(data []byte) entry       { return entry{kind: tar.TypeReg, mode: 0o644, data: data} }
func executable(data []byte) entry { return entry{kind: tar.TypeReg, mode: 0o755, data: data} }
func symlink(to string) entry      { return entry{kind: tar.TypeSymlink, mode: 0o777, link: to} }

func directory(mode int64, owner int) entry {
	return entry{kind: tar.TypeDir, mode: mode, owner: owner}
}

// copyFrom adds all the files of a file system under a directory.
func (t tree) copyFrom(from fs.FS, dir string) error {
	return fs.WalkDir(from, ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		data, err := fs.ReadFile(from, name)
		t[path.Join(dir, name)] = file(data)
		return err
	})
}

// tar supplies the parent directories that the tree leaves out.
func (t tree) tar() ([]byte, error) {
	all := tree{}
	for name := range t {
		for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
			all[dir] = directory(0o755, 0)
		}
	}
	maps.Copy(all, t)

	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		e := all[name]
		if e.kind == tar.TypeDir {
			name += "/"
		}
		err := w.WriteHeader(&tar.Header{
			Name: name, Typeflag: e.kind, Mode: e.mode, Uid: e.owner, Gid: e.owner,
			Linkname: e.link, Size: int64(len(e.data)), ModTime: epoch,
		})
		if err == nil {
			_, err = w.Write(e.data)
		}
		if err != nil {
			return nil, fmt.Errorf("cannot archive %s: %w", name, err)
		}
	}
	err := w.Close()
	return b.Bytes(), err
}

func (t tree) tarGzip() ([]byte, error) {
	data, err := t.tar()
	if err != nil {
		return nil, err
	}
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, err = w.Write(data)
	err = errors.Join(err, w.Close())
	return b.Bytes(), err
}
