package packages

import (
	"archive/tar"
	"bytes"
	"fmt"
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

	h "github.com/stillplane/stillplane/test/harness"
)

const pusher = "test-pusher"

// A fault answers one of core's requests, unless it returns false.
type fault func(http.ResponseWriter, *http.Request) bool

// A registry is an OCI registry on loopback that counts core's requests.
type registry struct {
	env *h.Env
	// host has a port, and prefix is what all of the test's repositories start with.
	host, prefix string
	requests     atomic.Int64
	fault        atomic.Pointer[fault]
}

func newRegistry(e *h.Env) *registry {
	r := &registry{env: e}
	store := ociregistry.New(ociregistry.Logger(stdlog.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if !strings.Contains(req.UserAgent(), pusher) {
			r.requests.Add(1)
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
	r.host = server.Listener.Addr().String()
	r.prefix = r.host + "/" + e.ID + "/"
	return r
}

// fail sets the registry's fault; nil is none.
func (r *registry) fail(f fault) { r.fault.Store(&f) }

func down(w http.ResponseWriter, _ *http.Request) bool {
	http.Error(w, "closed for repairs", http.StatusServiceUnavailable)
	return true
}

// push publishes a package of YAML documents, and returns its reference.
func (r *registry) push(repositoryAndTag string, documents ...string) string {
	r.env.T.Helper()
	return r.pushImage(repositoryAndTag, r.image(r.layer("package.yaml", []byte(strings.Join(documents, "\n---\n")))))
}

func (r *registry) pushImage(repositoryAndTag string, image ociv1.Image) string {
	r.env.T.Helper()
	ref, err := name.ParseReference(r.prefix + repositoryAndTag)
	r.env.Must(err)
	r.env.Must(remote.Write(ref, image, remote.WithUserAgent(pusher)))
	return ref.String()
}

func (r *registry) digest(image string) string {
	r.env.T.Helper()
	ref, err := name.ParseReference(image)
	r.env.Must(err)
	d, err := remote.Head(ref, remote.WithUserAgent(pusher))
	r.env.Must(err)
	return d.Digest.String()
}

func (r *registry) image(base ociv1.Layer) ociv1.Image {
	image, err := mutate.Append(empty.Image, mutate.Addendum{Layer: base, Annotations: map[string]string{"io.crossplane.xpkg": "base"}})
	r.env.Must(err)
	return image
}

func (r *registry) layer(file string, content []byte) ociv1.Layer {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	r.env.Must(w.WriteHeader(&tar.Header{Name: file, Mode: 0o755, Size: int64(len(content))}))
	_, err := w.Write(content)
	r.env.Must(err)
	r.env.Must(w.Close())
	return r.rawLayer(b.Bytes())
}

func (r *registry) rawLayer(data []byte) ociv1.Layer {
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(data)), nil })
	r.env.Must(err)
	return layer
}

// about returns a package's metadata, with fields of its spec. Its name makes
// each test's images, and so their entries in core's cache, its own.
func (w *world) about(kind string, fields ...string) string {
	return fmt.Sprintf("{apiVersion: meta.pkg.crossplane.io/v1, kind: %s, metadata: {name: %s}, spec: {%s}}", kind, w.ID, strings.Join(fields, ", "))
}

// release returns a comment that sets one version's image apart from another's.
func release(version string) string { return "# " + version }

func (w *world) needs(kind, repository, constraint string) string {
	return fmt.Sprintf("dependsOn: [{apiVersion: pkg.crossplane.io/v1, kind: %s, package: %q, version: %q}]", kind, w.prefix+repository, constraint)
}

// version returns a version of a CRD whose spec has string fields.
func version(name string, storage bool, fields ...string) string {
	var properties []string
	for _, f := range fields {
		properties = append(properties, f+": {type: string}")
	}
	return fmt.Sprintf("{name: %s, served: true, storage: %t, schema: {openAPIV3Schema: {type: object, properties: {spec: {type: object, properties: {%s}}}}}}",
		name, storage, strings.Join(properties, ", "))
}

// kind returns a cluster-scoped kind in the packages' group.
func (w *world) kind(name string) h.Kind { return w.Kind(w.group+"/v1", name).In("") }

// crd returns a kind's CRD, with the given versions or else v1.
func crd(k h.Kind, versions ...string) string {
	if len(versions) == 0 {
		versions = []string{version("v1", true, "size")}
	}
	return crdWith(k, "versions: ["+strings.Join(versions, ", ")+"]")
}

func crdWith(k h.Kind, fields string) string {
	return fmt.Sprintf("{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: %s, creationTimestamp: null}, spec: {group: %s, scope: Cluster, names: {kind: %s, plural: %s}, %s}}",
		k.CRDName(), k.Group(), k.Kind, k.Plural, fields)
}

// served waits until a kind's CRD is established, and returns it.
func (w *world) served(k h.Kind, checks ...h.Check) h.Object {
	w.T.Helper()
	return w.CRDs().Await(k.CRDName(), append(checks, h.Cond("Established", "True"))...)
}
