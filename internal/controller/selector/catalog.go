package selector

import (
	"context"
	"fmt"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
	"github.com/stillplane/stillplane/internal/compose"
)

const indexByComposition = "composition"

// A Catalog finds Compositions and revisions in the manager's cache.
type Catalog struct {
	Cache client.Reader
	// Live tells whether the cache is behind.
	Live client.Reader

	// DeletionPolicies is set if a Composition's deletionPolicy is honoured.
	DeletionPolicies bool
}

// NewCatalog indexes the cache, which must not have started.
func NewCatalog(ctx context.Context, cache client.Reader, indexer client.FieldIndexer) (Catalog, error) {
	err := indexer.IndexField(ctx, &v1.CompositionRevision{}, indexByComposition, func(o client.Object) []string {
		return []string{o.GetLabels()[xpv1.LabelCompositionName]}
	})
	if err != nil {
		return Catalog{}, fmt.Errorf("cannot index CompositionRevisions: %w", err)
	}
	return Catalog{Cache: cache}, nil
}

// Select works out an XR's selection. With an error it returns as much as could
// be settled.
func (c Catalog) Select(ctx context.Context, xrd *xpv1.CompositeResourceDefinition, xr *unstructured.Unstructured) (*Selection, error) {
	ch := &chooser{Catalog: c, Selection: &Selection{Deletion: compose.Background}, xrd: xrd, xr: xr, layout: LayoutOf(xrd)}
	if meta.WasDeleted(xr) {
		return ch.Selection, ch.deleted(ctx)
	}
	return ch.Selection, ch.choose(ctx)
}
