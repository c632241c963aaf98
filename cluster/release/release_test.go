//go:build linux

package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"go/build"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/validate"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return data
}

// program builds a Go program that only imports a package.
func program(t *testing.T, imported string) string {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "main.go"), fmt.Appendf(nil, "package main\nimport _ %q\nfunc main() {}\n", imported), 0o644))
	cmd := exec.CommandContext(t.Context(), "go", "build", "-o", "program", "main.go")
	cmd.Dir, cmd.Stderr = dir, t.Output()
	check(t, cmd.Run())
	return filepath.Join(dir, "program")
}

// command copies the inputs to a new directory, with a mode and a time.
func command(t *testing.T, binary string, mode os.FileMode, modified time.Time) *imageCmd {
	dir := t.TempDir()
	for file, data := range map[string][]byte{"crossplane": read(t, binary), "LICENSE": []byte("terms"), "crds/a.yaml": []byte("a"), "crds/b.yaml": []byte("b")} {
		path := filepath.Join(dir, file)
		check(t, save(path, data))
		check(t, os.Chmod(path, mode))
		check(t, os.Chtimes(path, modified, modified))
	}
	return &imageCmd{
		inputs: inputs{Release: "1.2.3", License: dir + "/LICENSE", Binaries: []string{dir + "/crossplane"}},
		CRDs:   dir + "/crds", Out: dir + "/dist/image.tar",
	}
}

func TestOutputDependsOnlyOnContent(t *testing.T) {
	binary, archive := program(t, "errors"), "stillplane_1.2.3_linux_"+runtime.GOARCH+".tar.gz"
	var dirs []string
	for _, c := range []*imageCmd{command(t, binary, 0o755, time.Now()), command(t, binary, 0o600, time.Unix(1e9, 0))} {
		dirs = append(dirs, filepath.Dir(c.Out))
		check(t, c.Run())
		check(t, (&archivesCmd{inputs: c.inputs, Out: filepath.Dir(c.Out)}).Run())
	}
	for _, file := range []string{"image.tar", archive} {
		if !bytes.Equal(read(t, dirs[0]+"/"+file), read(t, dirs[1]+"/"+file)) {
			t.Errorf("%s differs", file)
		}
	}
	if got, want := string(read(t, dirs[0]+"/SHA256SUMS")), fmt.Sprintf("%x  %s\n", sha256.Sum256(read(t, dirs[0]+"/"+archive)), archive); got != want {
		t.Errorf("got checksums %q, want %q", got, want)
	}
}

func TestPushGivesTheArchivesImage(t *testing.T) {
	c := command(t, program(t, "errors"), 0o755, time.Now())
	for _, variable := range []string{"HOME", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "REGISTRY_AUTH_FILE"} {
		t.Setenv(variable, t.TempDir()+"/none")
	}
	server := httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer server.Close()
	c.Push = server.Listener.Addr().String() + "/acme/stillplane"
	check(t, c.Run())

	tag, err := name.NewTag(c.Push + ":v1.2.3")
	check(t, err)
	index, err := remote.Index(tag)
	check(t, err)
	check(t, validate.Index(index))
	digest, err := index.Digest()
	check(t, err)
	if !bytes.Contains(read(t, c.Out), []byte(digest.String())) {
		t.Errorf("the archive lacks %s", digest)
	}
}

func TestPushNeedsAHost(t *testing.T) {
	for push, want := range map[string]string{
		"registry.invalid/a":       "registry.invalid/a:v1.2.3",
		"registry.invalid:5/a:b":   "registry.invalid:5/a:b",
		"acme/stillplane":          "",
		"true":                     "",
		"registry.invalid/A":       "",
		"https://registry.invalid": "",
	} {
		tag, err := (&imageCmd{inputs: inputs{Release: "1.2.3"}, Push: push}).tag()
		if (err != nil) != (want == "") || err == nil && tag.Name() != want {
			t.Errorf("%s: got %q and %v, want %q", push, tag.Name(), err, want)
		}
	}
}

func TestBadInputWritesNothing(t *testing.T) {
	binary := program(t, "errors")
	cases := map[string]func(*imageCmd){
		"is not a Go program":     func(c *imageCmd) { c.Binaries = []string{c.License} },
		"are both for linux/":     func(c *imageCmd) { c.Binaries = append(c.Binaries, binary) },
		"there are no CRDs":       func(c *imageCmd) { c.CRDs = t.TempDir() },
		"cannot read the CRDs in": func(c *imageCmd) { c.CRDs += "-missing" },
	}
	if build.Default.CgoEnabled {
		cases["is dynamically linked"] = func(c *imageCmd) { c.Binaries = []string{program(t, "net")} }
	}
	for want, spoil := range cases {
		c := command(t, binary, 0o755, time.Now())
		spoil(c)
		if err := c.Run(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
		if _, err := os.Stat(c.Out); err == nil {
			t.Errorf("%s: an image was written", want)
		}
	}
	for _, release := range []string{"", "v1.2.3", "1.2", "1.2.3+build"} {
		if (inputs{Release: release}).Validate() == nil {
			t.Errorf("release %q was accepted", release)
		}
	}
}
