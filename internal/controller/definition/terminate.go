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

// terminate takes one step: the XRs go, then the CRD, then the XRD. Each
// deletion's event brings the next step.
func (r *reconciler) terminate(ctx context.Context, xrd *xpv1.CompositeResourceDefinition, status *xpv1.CompositeResourceDefinitionStatus) error {
	status.SetConditions(xpv1.TerminatingComposite().WithObservedGeneration(xrd.Generation))
	crd, err := r.crds.get(ctx, xrd.Name)
	if err != nil {
		return failure{reasonTerminate, err}
	}
	if crd != nil && metav1.IsControlledBy(crd, xrd) {
		if err := r.remove(ctx, xrd, crd); err != nil {
			return failure{reasonTerminate, err}
		}
		return nil
	}

	// A CRD that the XRD does not control stays, with its objects.
	r.kinds.stop(xrd.Name)
	if !meta.FinalizerExists(xrd, finalizer) {
		return nil
	}
	meta.RemoveFinalizer(xrd, finalizer)
	if err := r.client.Update(ctx, xrd); client.IgnoreNotFound(err) != nil {
		return failure{reasonTerminate, fmt.Errorf("cannot remove the finalizer: %w", err)}
	}
	return nil
}

// remove leaves the controllers running until the CRD is gone. An XR created at
// the last moment would otherwise keep its finalizer, and hold the CRD for ever.
func (r *reconciler) remove(ctx context.Context, xrd *xpv1.CompositeResourceDefinition, crd *extv1.CustomResourceDefinition) error {
	if rtxcrd.IsEstablished(crd.Status) {
		kind, _ := r.kinds.run(xrd, crd)
		if meta.WasDeleted(crd) {
			return nil // The API server deletes the XRs itself.
		}
		if err := kind.XRs.Ready(ctx); err != nil {
			return err
		}
		names := kind.XRs.Names()
		for _, name := range names {
			if xr := kind.XRs.Cached(name); xr == nil || meta.WasDeleted(xr) {
				continue
			}
			if err := kind.XRs.Client(name.Namespace).Delete(ctx, name.Name, metav1.DeleteOptions{}); client.IgnoreNotFound(err) != nil {
				return fmt.Errorf("cannot delete %s %q: %w", kind.GVK.Kind, name.Name, err)
			}
		}
		if len(names) > 0 {
			return nil
		}
	}
	if meta.WasDeleted(crd) {
		return nil
	}
	err := r.crds.informer.Client("").Delete(ctx, crd.Name, *metav1.NewPreconditionDeleteOptions(string(crd.UID)))
	if client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("cannot delete the CRD: %w", err)
	}
	return nil
}
