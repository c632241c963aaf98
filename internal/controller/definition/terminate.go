package definition

import (
	"context"
	"fmt"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	rtxcrd "github.com/crossplane/crossplane-runtime/v2/pkg/xcrd"
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

// terminate takes one step: the claims go and then their CRD, the XRs and then
// theirs, and last the XRD. Each deletion's event brings the next step. Claims
// go first so that each deletes its XR by its own policy, and recreates none.
func (r *reconciler) terminate(ctx context.Context, xrd *xpv1.CompositeResourceDefinition, status *xpv1.CompositeResourceDefinitionStatus) error {
	var last *side
	var lastCRD *extv1.CustomResourceDefinition
	for _, s := range []*side{r.xrs, r.claims} {
		crd, err := r.windDown(ctx, s, xrd, status)
		if err != nil {
			return failure{s.reasonRemove, err}
		}
		if crd != nil {
			last, lastCRD = s, crd
		}
	}
	if last == nil {
		return blame(reasonTerminate, r.release(ctx, xrd, r.claims.finalizer, r.xrs.finalizer))
	}
	return blame(last.reasonRemove, r.remove(ctx, last, xrd, lastCRD))
}

// windDown returns the side's CRD if that is still to be removed, and keeps its
// controllers running until it is. An object created at the last moment would
// otherwise keep its finalizer, and hold the CRD for ever.
func (r *reconciler) windDown(ctx context.Context, s *side, xrd *xpv1.CompositeResourceDefinition, status *xpv1.CompositeResourceDefinitionStatus) (*extv1.CustomResourceDefinition, error) {
	if s.crdName(xrd) != "" {
		status.SetConditions(s.terminating().WithObservedGeneration(xrd.Generation))
	}
	crd, err := r.crdOf(ctx, s, xrd)
	if err != nil {
		return nil, err
	}
	// A CRD that the XRD does not control stays, with its objects.
	if crd == nil || !metav1.IsControlledBy(crd, xrd) {
		s.stop(xrd.Name)
		return nil, nil
	}
	if rtxcrd.IsEstablished(crd.Status) {
		s.run(xrd, crd)
	}
	return crd, nil
}

func (r *reconciler) release(ctx context.Context, xrd *xpv1.CompositeResourceDefinition, finalizers ...string) error {
	held := len(xrd.Finalizers)
	for _, f := range finalizers {
		meta.RemoveFinalizer(xrd, f)
	}
	if len(xrd.Finalizers) == held {
		return nil
	}
	if err := r.client.Update(ctx, xrd); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("cannot remove the finalizer: %w", err)
	}
	return nil
}

// remove deletes a side's objects or, if there are none, its CRD.
func (r *reconciler) remove(ctx context.Context, s *side, xrd *xpv1.CompositeResourceDefinition, crd *extv1.CustomResourceDefinition) error {
	if meta.WasDeleted(crd) {
		return nil // The API server deletes the objects itself.
	}
	if kind := s.get(xrd.Name); kind != nil && rtxcrd.IsEstablished(crd.Status) {
		if err := kind.objects.Ready(ctx); err != nil {
			return err
		}
		names := kind.objects.Names()
		for _, name := range names {
			if o := kind.objects.Cached(name); o == nil || meta.WasDeleted(o) {
				continue
			}
			if err := kind.objects.Client(name.Namespace).Delete(ctx, name.Name, metav1.DeleteOptions{}); client.IgnoreNotFound(err) != nil {
				return fmt.Errorf("cannot delete %s %q: %w", kind.gvk.Kind, name.Name, err)
			}
		}
		if len(names) > 0 {
			return nil
		}
	}
	err := r.crds.informer.Client("").Delete(ctx, crd.Name, *metav1.NewPreconditionDeleteOptions(string(crd.UID)))
	if client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("cannot delete the CRD: %w", err)
	}
	return nil
}
