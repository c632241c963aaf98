package image

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/stillplane/stillplane/internal/render/sandbox"
)

// Limits on an unpacked image.
const (
	maxBytes = 8 << 30
	maxFiles = 1_000_000
)

// unpack writes an image's files. Every write goes through an os.Root, which
// refuses any path or link that leads out of dir.
func unpack(ctx context.Context, img v1.Image, dir string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close() //nolint:errcheck // It holds no data.
	flat := mutate.Extract(img)
	defer flat.Close() //nolint:errcheck // It is a pipe.

	archive := tar.NewReader(flat)
	for files, size := 0, int64(0); ctx.Err() == nil; files++ {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			// A damaged layer is reported only after the end of the archive.
			if _, err := io.Copy(io.Discard, flat); err != nil {
				return err
			}
			return sandbox.Prepare(root)
		}
		if err != nil {
			return err
		}
		if h.Size > maxBytes-size || files == maxFiles {
			return fmt.Errorf("it unpacks to more than the limit of %d GiB or %d files", maxBytes>>30, maxFiles)
		}
		size += h.Size
		if err := write(root, h, archive); err != nil {
			return fmt.Errorf("cannot unpack %q: %w", h.Name, err)
		}
	}
	return context.Cause(ctx)
}

// write keeps neither owners nor set-ID bits, and leaves out devices and pipes.
func write(root *os.Root, h *tar.Header, content io.Reader) error {
	name := relative(h.Name)
	if err := root.MkdirAll(path.Dir(name), 0o755); err != nil {
		return err
	}
	// Upper layers come first, and win.
	if _, err := root.Lstat(name); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	switch h.Typeflag {
	case tar.TypeDir:
		return root.Mkdir(name, 0o755)
	case tar.TypeSymlink:
		return root.Symlink(h.Linkname, name)
	case tar.TypeLink:
		return root.Link(relative(h.Linkname), name)
	case tar.TypeReg:
		f, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, h.FileInfo().Mode()&0o755|0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(f, content)
		// Python trusts its compiled files only if the sources keep their times.
		return errors.Join(err, f.Close(), root.Chtimes(name, h.ModTime, h.ModTime))
	}
	return nil
}

func relative(name string) string { return path.Clean(strings.TrimLeft(name, "/")) }
