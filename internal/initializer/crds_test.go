package initializer_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/fstest"

	"golang.org/x/sync/errgroup"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/rand"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stillplane/stillplane/internal/initializer"
	"github.com/stillplane/stillplane/internal/initializer/initializertest"
)

// A widgets is the group of a test's own CRD.
type widgets string

func newWidgets() widgets { return widgets(rand.String(8) + ".example.org") }

// release makes a pod that release, with a CRD that stores the first version.
func (w widgets) release(release string, versions ...string) func(*initializer.Initializer) {
	var list []string
	for n, v := range versions {
		list = append(list, fmt.Sprintf(
			"{name: %s, served: true, storage: %t, schema: {openAPIV3Schema: {type: object, properties: {size: {type: integer}}}}}", v, n == 0))
	}
	crd := fmt.Sprintf(`---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.%s}
spec: {group: %[1]s, scope: Namespaced, names: {kind: Widget, plural: widgets}, versions: [%s]}
---
`, w, strings.Join(list, ","))
	return func(i *initializer.Initializer) {
		i.Release, i.CRDs = release, fstest.MapFS{"widgets.yaml": {Data: []byte(crd)}}
	}
}

func (w widgets) expect(t *testing.T, versions ...string) *extv1.CustomResourceDefinition {
	t.Helper()
	crd := &extv1.CustomResourceDefinition{}
	check(t, cluster.Admin.Get(t.Context(), client.ObjectKey{Name: "widgets." + string(w)}, crd))
	var got []string
	for _, v := range crd.Spec.Versions {
		got = append(got, v.Name)
	}
	if !slices.Equal(got, versions) || !slices.Equal(crd.Status.StoredVersions, versions[:1]) {
		t.Fatalf("the CRD has versions %q and stores %q, want %q and its first", got, crd.Status.StoredVersions, versions)
	}
	return crd
}

func TestStoredVersionIsMigratedBeforeItIsDropped(t *testing.T) {
	const count = 5
	w := newWidgets()
	mustRun(t, system, w.release("1.0.0", "v1alpha1"))
	for n := range count {
		create(t, fmt.Sprintf("{apiVersion: %s/v1alpha1, kind: Widget, metadata: {namespace: %s, name: w%d}, size: %[3]d}", w, system, n))
	}

	mustRun(t, system, w.release("2.0.0", "v1"))

	w.expect(t, "v1")
	// A list fails if even one object is stored in a version that is gone.
	list := &unstructured.UnstructuredList{}
	list.SetAPIVersion(string(w) + "/v1")
	list.SetKind("WidgetList")
	initializertest.Eventually(t, func() error { return cluster.Admin.List(t.Context(), list) })
	if len(list.Items) != count {
		t.Fatalf("%d objects are left of %d", len(list.Items), count)
	}
	for n, o := range list.Items {
		if o.Object["size"] != int64(n) {
			t.Errorf("%s has size %v", o.GetName(), o.Object["size"])
		}
	}
	if writes := mustRun(t, system, w.release("2.0.0", "v1")); len(writes) > 0 {
		t.Errorf("a second run wrote %q", writes)
	}
}

func TestOlderReleaseKeepsNewerCRD(t *testing.T) {
	w := newWidgets()
	older, newer := w.release("1.9.0", "v1"), w.release("1.10.0", "v2", "v1")
	var pods errgroup.Group
	for _, release := range []func(*initializer.Initializer){older, newer, older} {
		i, err := newPod(&initializertest.Writes{}, system)
		check(t, err)
		release(i)
		pods.Go(func() error { return i.Run(t.Context()) })
	}
	check(t, pods.Wait())
	w.expect(t, "v2", "v1")

	if writes := mustRun(t, system, older); len(writes) > 0 {
		t.Errorf("the older release wrote %q", writes)
	}

	// Crossplane's init patches the spec and leaves our annotations behind.
	patch := `{"metadata":{"labels":{"theirs":"kept"}},"spec":{"names":{"categories":["crossplane"]}}}`
	check(t, cluster.Admin.Patch(t.Context(), w.expect(t, "v2", "v1"), client.RawPatch(types.MergePatchType, []byte(patch))))
	mustRun(t, system, older)
	if crd := w.expect(t, "v1"); crd.Labels["theirs"] != "kept" {
		t.Errorf("labels are %v", crd.Labels)
	}
}

// lossy loses the answer to the first write of each method and path.
type lossy struct {
	next http.RoundTripper
	seen sync.Map
}

func (l *lossy) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := l.next.RoundTrip(req)
	if _, again := l.seen.LoadOrStore(req.Method+req.URL.Path, true); again || err != nil || req.Method == http.MethodGet {
		return resp, err
	}
	_ = resp.Body.Close()
	return nil, io.ErrUnexpectedEOF
}

func TestLostAnswersAreRetried(t *testing.T) {
	w, ns := newWidgets(), newNamespace(t)
	mustRun(t, system, w.release("1.0.0", "v1alpha1"))
	create(t, fmt.Sprintf("{apiVersion: %s/v1alpha1, kind: Widget, metadata: {namespace: %s, name: w}}", w, ns))

	cfg := cluster.Config(&initializertest.Writes{})
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return &lossy{next: next} })
	c, err := client.New(cfg, client.Options{Scheme: cluster.Admin.Scheme()})
	check(t, err)
	mustRun(t, ns, w.release("2.0.0", "v1"), func(i *initializer.Initializer) { i.Client = c })

	w.expect(t, "v1")
	verifyCore(t, ns)
}
