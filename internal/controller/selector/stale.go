package selector

import (
	"context"
	"fmt"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

// checkCache fails if the XR is to leave a revision of which the cache has no
// true account. The last leader may have moved it there while our watch of
// revisions lagged, and moving it back would delete what that revision added.
func (p *pass) checkCache(ctx context.Context, sel *Selection) error {
	current, _, _ := unstructured.NestedString(p.xr.Object, LayoutOf(p.XRD()).Path("compositionRevisionRef", "name")...)
	if current == "" || sel.Patch == nil || sel.Revision == nil || sel.Revision.Name == current {
		return nil
	}
	var live, cached v1.CompositionRevision
	key := client.ObjectKey{Name: current}
	if len(rest.IsValidPathSegmentName(current)) > 0 {
		return nil // No revision can have this name.
	}
	if err := p.Catalog.Live.Get(ctx, key, &live); apierrors.IsNotFound(err) {
		return nil
	} else if err != nil {
		return fmt.Errorf("cannot get CompositionRevision %q: %w", current, err)
	}
	// A rollback gives an old revision a new number.
	if p.Catalog.Cache.Get(ctx, key, &cached, client.UnsafeDisableDeepCopy) != nil || cached.Spec.Revision != live.Spec.Revision {
		return fmt.Errorf("the cache has yet to catch up with CompositionRevision %q", current)
	}
	return nil
}
