package harness

import (
	"archive/tar"
	"bytes"
	"io"
	stdlog "log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"

	"github.com/google/go-containerregistry/pkg/name"
	ociregistry "github.com/google/go-containerregistry/pkg/registry"
	ociv1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

const pusher = "test-pusher"

// A Fault answers one of core's requests, unless it returns false.
type Fault func(http.ResponseWriter, *http.Request) bool

// A Registry is an OCI registry on loopback that counts core's requests.
type Registry struct {
	// Host has a port, and Prefix is what all of the test's repositories start with.
	Host, Prefix string
	Requests     atomic.Int64

	env   *Env
	fault atomic.Pointer[Fault]
}

// Registry serves a registry until the test ends.
func (e *Env) Registry() *Registry {
	r := &Registry{env: e}
	store := ociregistry.New(ociregistry.Logger(stdlog.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if !strings.Contains(req.UserAgent(), pusher) {
			r.Requests.Add(1)
			if f := r.fault.Load(); f != nil && *f != nil && (*f)(w, req) {
				return
			}
		}
		store.ServeHTTP(w, req)
	}))
	e.T.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	r.Host = server.Listener.Addr().String()
	r.Prefix = r.Host + "/" + e.ID + "/"
	return r
}

// Fail sets the registry's fault; nil is none.
func (r *Registry) Fail(f Fault) { r.fault.Store(&f) }

// Push publishes a package of YAML documents, and returns its reference.
func (r *Registry) Push(repositoryAndTag string, documents ...string) string {
	r.env.T.Helper()
	return r.PushImage(repositoryAndTag, r.Image(r.Layer("package.yaml", []byte(strings.Join(documents, "\n---\n")))))
}

// PushImage publishes an image, and returns its reference.
func (r *Registry) PushImage(repositoryAndTag string, image ociv1.Image) string {
	r.env.T.Helper()
	ref, err := name.ParseReference(r.Prefix + repositoryAndTag)
	r.env.Must(err)
	r.env.Must(remote.Write(ref, image, remote.WithUserAgent(pusher)))
	return ref.String()
}

// Digest returns the digest that a reference resolves to.
func (r *Registry) Digest(image string) string {
	r.env.T.Helper()
	ref, err := name.ParseReference(image)
	r.env.Must(err)
	d, err := remote.Head(ref, remote.WithUserAgent(pusher))
	r.env.Must(err)
	return d.Digest.String()
}

// Image returns a package's image with the given base layer.
func (r *Registry) Image(base ociv1.Layer) ociv1.Image {
	image, err := mutate.Append(empty.Image, mutate.Addendum{Layer: base, Annotations: map[string]string{"io.crossplane.xpkg": "base"}})
	r.env.Must(err)
	return image
}

// Layer returns a layer that holds one file.
func (r *Registry) Layer(file string, content []byte) ociv1.Layer {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	r.env.Must(w.WriteHeader(&tar.Header{Name: file, Mode: 0o755, Size: int64(len(content))}))
	_, err := w.Write(content)
	r.env.Must(err)
	r.env.Must(w.Close())
	return r.RawLayer(b.Bytes())
}

// RawLayer returns a layer of any bytes.
func (r *Registry) RawLayer(data []byte) ociv1.Layer {
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil })
	r.env.Must(err)
	return layer
}
