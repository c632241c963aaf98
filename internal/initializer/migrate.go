package initializer

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"slices"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// migrate rewrites a CRD's objects in its storage version, and then records
// that no other is in use.
func (i *Initializer) migrate(ctx context.Context, crd *definition) error {
	storage, err := apihelpers.GetCRDStorageVersion(crd)
	if err != nil || slices.Equal(crd.Status.StoredVersions, []string{storage}) {
		return err
	}
	gvk := schema.GroupVersionKind{Group: crd.Spec.Group, Version: storage, Kind: crd.Spec.Names.Kind}
	if err := i.storesAs(ctx, gvk, crd.Spec.Names.Plural); err != nil {
		return err
	}
	i.Log.Info("Migrating stored objects", "crd", crd.Name, "from", crd.Status.StoredVersions, "to", storage)

	// The second sweep is for what a request already under way, or a slower API
	// server replica, stored in the old version during the first.
	for range 2 {
		if err := i.rewriteAll(ctx, gvk); err != nil {
			return err
		}
	}
	// This conflicts if anyone has changed the storage version meanwhile.
	crd.Status.StoredVersions = []string{storage}
	return i.Client.Status().Update(ctx, crd)
}

// storesAs checks that the API server has taken up a new storage version. Until
// then, rewriting an object would leave it in a version about to be dropped.
func (i *Initializer) storesAs(ctx context.Context, gvk schema.GroupVersionKind, plural string) error {
	served := &metav1.APIResourceList{}
	if err := i.Discovery.RESTClient().Get().AbsPath("apis", gvk.Group, gvk.Version).Do(ctx).Into(served); err != nil {
		return fmt.Errorf("cannot discover %s: %w", gvk.GroupVersion(), err)
	}
	sum := sha256.Sum256([]byte(gvk.Group + "/" + gvk.Version + "/" + gvk.Kind))
	hash := base64.StdEncoding.EncodeToString(sum[:8])
	for _, r := range served.APIResources {
		// The hash is optional in discovery.
		if r.Name == plural && (r.StorageVersionHash == hash || r.StorageVersionHash == "") {
			return nil
		}
	}
	return fmt.Errorf("%w for the API server to store version %s", errNotYet, gvk.Version)
}

// rewriteAll sends each object an empty patch, which the API server stores only
// if the object is in another version.
func (i *Initializer) rewriteAll(ctx context.Context, gvk schema.GroupVersionKind) error {
	for next := ""; ; {
		page := &metav1.PartialObjectMetadataList{}
		page.SetGroupVersionKind(gvk.GroupVersion().WithKind(gvk.Kind + "List"))
		if err := i.Client.List(ctx, page, client.Limit(500), client.Continue(next)); err != nil {
			return fmt.Errorf("cannot list objects to migrate: %w", err)
		}
		for _, o := range page.Items {
			o.SetGroupVersionKind(gvk)
			if err := i.Client.Patch(ctx, &o, client.RawPatch(types.MergePatchType, []byte("{}"))); client.IgnoreNotFound(err) != nil {
				return fmt.Errorf("cannot migrate %s %q: %w", gvk.Kind, o.Name, err)
			}
		}
		if next = page.Continue; next == "" {
			return nil
		}
	}
}
