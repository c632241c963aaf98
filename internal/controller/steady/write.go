package steady

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"

	pkgv1 "github.com/crossplane/crossplane/apis/v2/pkg/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/util/csaupgrade"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/stillplane/stillplane/internal/apply"
)

// Digest returns a short hash of values that is the same in every process.
func Digest(values ...any) string {
	h := sha256.New()
	_ = json.NewEncoder(h).Encode(values) // They all came from JSON.
	return hex.EncodeToString(h.Sum(nil)[:12])
}

// Edit stores a change to an object's metadata or spec, unless it is none. It
// fails if the object is out of date. Status set in memory stays.
func Edit[T client.Object](ctx context.Context, env *Env, o T, change func(T)) error {
	next := clone(o)
	change(next)
	if equality.Semantic.DeepEqual(o, next) {
		return nil
	}
	if err := env.Live.Patch(ctx, next, client.MergeFromWithOptions(o, client.MergeFromWithOptimisticLock{})); err != nil {
		return fmt.Errorf("cannot update %q: %w", o.GetName(), err)
	}
	change(o)
	o.SetResourceVersion(next.GetResourceVersion())
	o.SetGeneration(next.GetGeneration())
	return nil
}

// Fetch reads an object from the API server, and returns nil if there is none.
func (e *Env) Fetch(ctx context.Context, gvk schema.GroupVersionKind, key client.ObjectKey) (*unstructured.Unstructured, error) {
	o := &unstructured.Unstructured{}
	o.SetGroupVersionKind(gvk)
	switch err := e.Live.Get(ctx, key, o); {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("cannot get %s %q: %w", gvk.Kind, key.Name, err)
	}
	return o, nil
}

// Apply force-applies want, and leaves the result in it. Crossplane up to v2.3
// wrote the same objects without apply, so its fields first become manager's:
// otherwise none could be removed. want's controller replaces any other.
func (e *Env) Apply(ctx context.Context, want *unstructured.Unstructured, manager string) error {
	live := Metadata(want.GroupVersionKind())
	err := e.Live.Get(ctx, client.ObjectKeyFromObject(want), live)
	if err == nil {
		err = e.inherit(ctx, live, metav1.GetControllerOf(want), manager)
	}
	if client.IgnoreNotFound(err) == nil {
		err = e.Live.Apply(ctx, client.ApplyConfigurationFromUnstructured(want), client.FieldOwner(manager), client.ForceOwnership)
	}
	if err != nil {
		return fmt.Errorf("cannot apply %s %q: %w", want.GetKind(), want.GetName(), err)
	}
	return nil
}

func (e *Env) inherit(ctx context.Context, live *metav1.PartialObjectMetadata, controller *metav1.OwnerReference, manager string) error {
	upgraded := live.DeepCopy()
	if err := csaupgrade.UpgradeManagedFields(upgraded, sets.New(apply.ManagerCore, "before-first-apply"), manager); err != nil {
		return err
	}
	return Edit(ctx, e, live, func(o *metav1.PartialObjectMetadata) {
		o.ManagedFields = upgraded.ManagedFields
		if old := metav1.GetControllerOf(o); old != nil && controller != nil && old.UID != controller.UID {
			o.OwnerReferences = slices.DeleteFunc(o.OwnerReferences, func(ref metav1.OwnerReference) bool { return ref.UID == old.UID })
		}
	})
}

// Claimable returns an error if o has a controller that it must stay with: any
// but those given and package revisions that are inactive or gone.
func (e *Env) Claimable(ctx context.Context, o metav1.Object, ours ...metav1.OwnerReference) error {
	ref := metav1.GetControllerOf(o)
	if ref == nil || slices.ContainsFunc(ours, func(r metav1.OwnerReference) bool { return r.UID == ref.UID }) {
		return nil
	}
	taken := fmt.Errorf("it is controlled by %s %q", ref.Kind, ref.Name)
	blank, _ := e.Client.Scheme().New(schema.FromAPIVersionAndKind(ref.APIVersion, ref.Kind))
	rev, ok := blank.(pkgv1.PackageRevision)
	if !ok {
		return taken
	}
	key := client.ObjectKey{Name: ref.Name}
	err := e.Client.Get(ctx, key, rev)
	if err != nil || rev.GetUID() != ref.UID {
		// The cache may not have heard of it yet.
		err = e.Live.Get(ctx, key, rev)
	}
	if err == nil && rev.GetUID() == ref.UID && rev.GetDesiredState() == pkgv1.PackageRevisionActive {
		return taken
	}
	return client.IgnoreNotFound(err)
}
