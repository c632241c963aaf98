package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/stillplane/stillplane/cluster"
)

type imageCmd struct {
	inputs

	CRDs string `help:"Directory of the CRDs for /crds." name:"crds" placeholder:"DIR" required:""`
	Out  string `help:"Write an OCI archive." placeholder:"FILE"`
	Push string `help:"Push, with Docker's credentials. The default tag is v and the release." placeholder:"HOST/REPOSITORY[:TAG]"`
}

func (c *imageCmd) Run() error {
	tag, err := c.tag()
	if err != nil {
		return err
	}
	index, err := c.index()
	if err != nil {
		return err
	}
	if c.Out != "" {
		if err := saveImage(c.Out, tag, index); err != nil {
			return fmt.Errorf("cannot write %s: %w", c.Out, err)
		}
	}
	if c.Push != "" {
		if err := remote.WriteIndex(tag, index, remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
			return fmt.Errorf("cannot push %s: %w", tag.Name(), err)
		}
	}
	digest, err := index.Digest()
	if err != nil {
		return err
	}
	fmt.Printf("%s@%s\n", tag.Name(), digest)
	return nil
}

// tag has no default registry, so that a forgotten host publishes nothing.
func (c *imageCmd) tag() (name.Tag, error) {
	version := name.WithDefaultTag("v" + c.Release)
	switch {
	case c.Push == "" && c.Out == "":
		return name.Tag{}, errors.New("pass --out, --push or both")
	case c.Push == "":
		return name.NewTag("stillplane", name.WithDefaultRegistry("localhost"), version)
	}
	tag, err := name.NewTag(c.Push, name.WithDefaultRegistry(""), version)
	if err != nil || tag.RegistryStr() == "" || strings.Contains(c.Push, "://") {
		return name.Tag{}, errors.Join(fmt.Errorf("--push is %q, and must be HOST/REPOSITORY or HOST/REPOSITORY:TAG", c.Push), err)
	}
	return tag, nil
}

// index returns an image for each binary. They share all layers but the last.
func (c *imageCmd) index() (v1.ImageIndex, error) {
	binaries, err := readBinaries(c.Binaries)
	if err != nil {
		return nil, err
	}
	base, err := baseFiles()
	if err != nil {
		return nil, err
	}
	manifests, err := c.manifests()
	if err != nil {
		return nil, err
	}
	var index v1.ImageIndex = empty.Index
	for _, b := range binaries {
		if err := b.checkStatic(); err != nil {
			return nil, err
		}
		// The link is at the path that Crossplane v1.20's image has.
		program := tree{"bin/crossplane": executable(b.data), "usr/local/bin/crossplane": symlink("../../../bin/crossplane")}
		config := c.config(b)
		image, err := assemble(config, base, manifests, program)
		if err != nil {
			return nil, fmt.Errorf("cannot make the image of %s: %w", b.path, err)
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: config.Platform()}})
	}
	return index, nil
}

func (c *imageCmd) manifests() (tree, error) {
	t := tree{}
	if err := t.copyFrom(os.DirFS(c.CRDs), "crds"); err != nil {
		return nil, fmt.Errorf("cannot read the CRDs in %s: %w", c.CRDs, err)
	}
	if len(t) == 0 {
		return nil, fmt.Errorf("there are no CRDs in %s", c.CRDs)
	}
	license, err := os.ReadFile(c.License)
	t["usr/share/doc/stillplane/LICENSE"] = file(license)
	t["webhookconfigurations/usage.yaml"] = file(cluster.UsageWebhook)
	return t, err
}

func (c *imageCmd) config(b binary) *v1.ConfigFile {
	return &v1.ConfigFile{
		OS: b.os, Architecture: b.arch, Created: v1.Time{Time: epoch}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			User:         strconv.Itoa(nonroot),
			Entrypoint:   []string{"/bin/crossplane"},
			Env:          []string{"PATH=/usr/local/bin:/usr/bin:/bin", "SSL_CERT_FILE=/" + rootsFile},
			WorkingDir:   "/",
			ExposedPorts: map[string]struct{}{"8080/tcp": {}},
			Labels: map[string]string{
				"org.opencontainers.image.title":    "Stillplane",
				"org.opencontainers.image.version":  c.Release,
				"org.opencontainers.image.licenses": "Apache-2.0",
			},
		},
	}
}

func assemble(config *v1.ConfigFile, layers ...tree) (v1.Image, error) {
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), config)
	if err != nil {
		return nil, err
	}
	for _, files := range layers {
		data, err := files.tarGzip()
		if err != nil {
			return nil, err
		}
		open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil }
		layer, err := tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer))
		if err != nil {
			return nil, err
		}
		if image, err = mutate.Append(image, mutate.Addendum{Layer: layer, History: v1.History{Created: config.Created}}); err != nil {
			return nil, err
		}
	}
	return image, nil
}

// saveImage writes an OCI layout as one tar file.
func saveImage(path string, tag name.Tag, index v1.ImageIndex) error {
	dir, err := os.MkdirTemp("", "stillplane-image-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // The archive is whole by then.
	oci, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	names := map[string]string{"org.opencontainers.image.ref.name": tag.TagStr(), "io.containerd.image.name": tag.Name()}
	if err := oci.AppendIndex(index, layout.WithAnnotations(names)); err != nil {
		return err
	}
	files := tree{}
	if err := files.copyFrom(os.DirFS(dir), "."); err != nil {
		return err
	}
	data, err := files.tar()
	if err != nil {
		return err
	}
	return save(path, data)
}
