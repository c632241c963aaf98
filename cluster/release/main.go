// Release packs built binaries into a container image or into archives. What it
// writes depends only on its inputs, go.mod and the version of Go.
package main

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/Masterminds/semver/v3"
	"github.com/alecthomas/kong"
)

// inputs are common to both commands.
type inputs struct {
	Release  string   `help:"Version that the binaries were built as, such as 1.2.3." required:""`
	License  string   `default:"LICENSE" help:"License file to include."`
	Binaries []string `arg:"" help:"The crossplane binary, once for each platform."`
}

// Validate is called by kong. Build metadata is refused because a tag cannot hold a "+".
func (in inputs) Validate() error {
	if v, err := semver.StrictNewVersion(in.Release); err != nil || v.Metadata() != "" {
		return fmt.Errorf("--release is %q, and must be a version such as 1.2.3 or 1.2.3-rc.1", in.Release)
	}
	return nil
}

func main() {
	var cli struct {
		Image    imageCmd    `cmd:"" help:"Make an OCI image for all the binaries' platforms, and print its digest."`
		Archives archivesCmd `cmd:"" help:"Make an archive of each binary, and a file of their checksums."`
	}
	ctx := kong.Parse(&cli, kong.Name("release"))
	ctx.FatalIfErrorf(ctx.Run())
}

// save leaves no half-written file under the final name.
func save(path string, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(path+".part", data, 0o644); err != nil {
		return err
	}
	return os.Rename(path+".part", path)
}
