package harness

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	kerrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
)

// A Kind reads and writes the objects of one kind in one namespace, as the
// cluster's administrator. Bodies are YAML with printf arguments. A method
// that returns no error ends the test when it fails.
type Kind struct {
	APIVersion, Kind, Plural string
	// Namespace is empty for a cluster-scoped kind, or to list all namespaces.
	Namespace string

	env     *Env
	manager string
	labels  string
}

// Kind returns a kind in the test's namespace.
func (e *Env) Kind(apiVersion, kind string) Kind {
	plural, _ := meta.UnsafeGuessKindToResource(schema.FromAPIVersionAndKind(apiVersion, kind))
	return Kind{APIVersion: apiVersion, Kind: kind, Plural: plural.Resource, Namespace: e.ID, env: e, manager: "tester"}
}

// In returns the kind in another namespace.
func (k Kind) In(namespace string) Kind {
	k.Namespace = namespace
	return k
}

// As returns the kind, written by another field manager.
func (k Kind) As(manager string) Kind {
	k.manager = manager
	return k
}

// Labelled returns the kind, watched only where a label selector matches.
func (k Kind) Labelled(selector string) Kind {
	k.labels = selector
	return k
}

// Version returns the kind in another API version.
func (k Kind) Version(version string) Kind {
	k.APIVersion = k.Group() + "/" + version
	return k
}

// Group returns the API group.
func (k Kind) Group() string { return k.gvk().Group }

// GroupKind returns Kind.group, as core's metrics write it.
func (k Kind) GroupKind() string { return k.gvk().GroupKind().String() }

// CRDName returns the name of the kind's CRD or XRD.
func (k Kind) CRDName() string { return k.Plural + "." + k.Group() }

func (k Kind) gvk() schema.GroupVersionKind {
	return schema.FromAPIVersionAndKind(k.APIVersion, k.Kind)
}

func (k Kind) client() dynamic.ResourceInterface {
	return k.env.suite.client.Resource(k.gvk().GroupVersion().WithResource(k.Plural)).Namespace(k.Namespace)
}

func (k Kind) manifest(name, format string, args ...any) *unstructured.Unstructured {
	u := &unstructured.Unstructured{Object: k.env.parse(format, args...)}
	u.SetGroupVersionKind(k.gvk())
	if name != "" {
		u.SetName(name)
	}
	return u
}

// Requests outlive the test's context, which ends before its cleanups run.
func (k Kind) ctx() context.Context { return context.WithoutCancel(k.env.T.Context()) }

// TryCreate creates an object.
func (k Kind) TryCreate(name, format string, args ...any) error {
	_, err := k.client().Create(k.ctx(), k.manifest(name, format, args...), metav1.CreateOptions{FieldManager: k.manager, FieldValidation: metav1.FieldValidationStrict})
	return err
}

// Create creates an object.
func (k Kind) Create(name, format string, args ...any) {
	k.env.T.Helper()
	k.env.Must(k.TryCreate(name, format, args...))
}

// CreateMany creates objects named prefix-0, prefix-1 and so on, several at a
// time.
func (k Kind) CreateMany(prefix string, n int, format string, args ...any) {
	k.env.T.Helper()
	var g errgroup.Group
	g.SetLimit(8)
	for i := range n {
		g.Go(func() error { return k.TryCreate(fmt.Sprintf("%s-%d", prefix, i), format, args...) })
	}
	k.env.Must(g.Wait())
}

// Apply applies an object, by force.
func (k Kind) Apply(name, format string, args ...any) {
	k.env.T.Helper()
	k.env.Must(k.TryApply(name, format, args...))
}

// TryApply applies an object, by force.
func (k Kind) TryApply(name, format string, args ...any) error {
	_, err := k.client().Apply(k.ctx(), name, k.manifest(name, format, args...), metav1.ApplyOptions{FieldManager: k.manager, Force: true})
	return err
}

// Patch sends a JSON merge patch.
func (k Kind) Patch(name, format string, args ...any) {
	k.env.T.Helper()
	k.env.Must(k.TryPatch(name, format, args...))
}

// TryPatch sends a JSON merge patch: to the status subresource if that is the
// field it sets.
func (k Kind) TryPatch(name, format string, args ...any) error {
	return k.patch(name, k.env.parse(format, args...))
}

func (k Kind) patch(name string, body Object) error {
	var subresource []string
	if body["status"] != nil {
		subresource = []string{"status"}
	}
	_, err := k.client().Patch(k.ctx(), name, types.MergePatchType, []byte(JSON(body)), metav1.PatchOptions{FieldManager: k.manager}, subresource...)
	return err
}

// Delete deletes an object, if it exists, and its dependents in the background.
func (k Kind) Delete(name string) {
	k.env.T.Helper()
	k.env.Must(gone(k.client().Delete(k.ctx(), name, metav1.DeleteOptions{})))
}

// TryDelete deletes an object.
func (k Kind) TryDelete(name string, options metav1.DeleteOptions) error {
	return k.client().Delete(k.ctx(), name, options)
}

// DeleteForeground deletes an object after its dependents.
func (k Kind) DeleteForeground(name string) {
	k.env.T.Helper()
	k.env.Must(k.client().Delete(k.ctx(), name, metav1.DeleteOptions{PropagationPolicy: new(metav1.DeletePropagationForeground)}))
}

func gone(err error) error {
	if kerrors.IsNotFound(err) {
		return nil
	}
	return err
}

// Get returns an object, or nil if there is none.
func (k Kind) Get(name string) Object {
	k.env.T.Helper()
	u, err := k.client().Get(k.ctx(), name, metav1.GetOptions{})
	if err != nil {
		k.env.Must(gone(err))
		return nil
	}
	return u.Object
}

// List returns the objects that match all the label selectors.
func (k Kind) List(selectors ...string) []Object {
	k.env.T.Helper()
	var list *unstructured.UnstructuredList
	// A kind's endpoint is briefly missing while its CRD changes.
	k.env.Eventually(func() (err error) {
		list, err = k.client().List(k.ctx(), metav1.ListOptions{LabelSelector: strings.Join(selectors, ",")})
		return err
	})
	out := make([]Object, len(list.Items))
	for i, u := range list.Items {
		out[i] = u.Object
	}
	return out
}

// Live is List without the objects that are being deleted. Those may linger for
// the 30 s that Kubernetes' garbage collector takes to notice a new kind.
func (k Kind) Live(selectors ...string) []Object {
	k.env.T.Helper()
	return slices.DeleteFunc(k.List(selectors...), Object.Deleting)
}

// Expect asserts that an object passes the checks now, and returns it.
func (k Kind) Expect(name string, checks ...Check) Object {
	k.env.T.Helper()
	o := k.Get(name)
	if err := o.Check(checks...); err != nil {
		k.env.T.Fatalf("%s: %v", name, err)
	}
	return o
}

// Await waits until an object exists and passes the checks, and returns it.
func (k Kind) Await(name string, checks ...Check) (o Object) {
	k.env.T.Helper()
	k.env.Eventually(func() error {
		if o = k.Get(name); o == nil {
			return fmt.Errorf("there is no %s %s", k.Kind, name)
		}
		return o.Check(checks...)
	})
	return o
}

// AwaitAll waits until exactly n objects are live and all pass the checks, and
// returns them.
func (k Kind) AwaitAll(n int, checks ...Check) (all []Object) {
	k.env.T.Helper()
	k.env.Eventually(func() error {
		if all = k.Live(); len(all) != n {
			return fmt.Errorf("there are %d %s, want %d", len(all), k.Plural, n)
		}
		for _, o := range all {
			if err := o.Check(checks...); err != nil {
				return err
			}
		}
		return nil
	})
	return all
}

// AwaitGone waits until an object does not exist.
func (k Kind) AwaitGone(name string) {
	k.env.T.Helper()
	k.env.Eventually(func() error {
		if o := k.Get(name); o != nil {
			return fmt.Errorf("%s %s still exists, with finalizers %v", k.Kind, name, o.Get("metadata.finalizers"))
		}
		return nil
	})
}

// TryGet returns an object, or nil if there is none. Unlike Get, it may be
// called while the API server is down, and from any goroutine.
func (k Kind) TryGet(name string) (Object, error) {
	u, err := k.client().Get(k.ctx(), name, metav1.GetOptions{})
	if err != nil {
		return nil, gone(err)
	}
	return u.Object, nil
}
