// Package definition turns each XRD into a CRD, and runs the controllers of its
// XRs for as long as that CRD exists.
package definition

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	rtxcrd "github.com/crossplane/crossplane-runtime/v2/pkg/xcrd"
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	corev1 "k8s.io/api/core/v1"
	extv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/events"
	"github.com/stillplane/stillplane/internal/watch"
	"github.com/stillplane/stillplane/internal/xcrd"
)

const finalizer = "defined.apiextensions.crossplane.io"

// The reasons of events.
const (
	reasonRender    = "RenderCRD"
	reasonEstablish = "EstablishComposite"
	reasonRestart   = "RestartComposite"
	reasonTerminate = "TerminateComposite"
)

// A failure is an error with the reason under which to report it.
type failure struct {
	reason string
	error
}

func (f failure) Unwrap() error { return f.error }

// errNotServed means that the API server has yet to serve an established CRD.
var errNotServed = errors.New("the kind is not served yet")

type reconciler struct {
	client client.Client
	crds   *crds
	kinds  *Kinds
	events *events.Recorder
}

func (r *reconciler) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	xrd := &xpv1.CompositeResourceDefinition{}
	if err := r.client.Get(ctx, req.NamespacedName, xrd); err != nil {
		if apierrors.IsNotFound(err) {
			r.kinds.stop(req.Name)
			r.crds.forget(req.Name)
		}
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if meta.IsPaused(xrd) {
		return reconcile.Result{}, nil
	}

	status := xrd.Status.DeepCopy()
	var err error
	if meta.WasDeleted(xrd) {
		err = r.terminate(ctx, xrd, status)
	} else {
		err = r.establish(ctx, xrd, status)
	}
	if !apierrors.IsConflict(err) && !errors.Is(err, errNotServed) {
		err = errors.Join(r.report(ctx, xrd, status, err), err)
	}
	if apierrors.IsConflict(err) || errors.Is(err, errNotServed) {
		return reconcile.Result{Requeue: true}, nil //nolint:staticcheck // This wants the backoff without the error log.
	}
	return reconcile.Result{}, err
}

func (r *reconciler) establish(ctx context.Context, xrd *xpv1.CompositeResourceDefinition, status *xpv1.CompositeResourceDefinitionStatus) error {
	if !meta.FinalizerExists(xrd, finalizer) {
		meta.AddFinalizer(xrd, finalizer)
		if err := r.client.Update(ctx, xrd); err != nil {
			return fmt.Errorf("cannot add the finalizer: %w", err)
		}
	}
	crd, err := r.crds.get(ctx, xrd.Name)
	if err != nil {
		return err
	}
	// An edit that is refused leaves the XRs running on the CRD as it was.
	want, refused := xcrd.ForComposite(xrd)
	if refused != nil {
		refused = reconcile.TerminalError(failure{reasonRender, fmt.Errorf("cannot render the CRD: %w", refused)})
	} else {
		crd, refused = r.crds.ensure(ctx, xrd, crd, want)
	}
	if crd == nil || !metav1.IsControlledBy(crd, xrd) {
		r.kinds.stop(xrd.Name)
		return refused
	}
	if !rtxcrd.IsEstablished(crd.Status) {
		return errors.Join(refused, namesRefused(crd))
	}

	kind, edited := r.kinds.run(xrd, crd)
	if err := kind.XRs.Ready(ctx); err != nil {
		if _, unknown := errors.AsType[*watch.UnknownKindError](err); unknown {
			return cmp.Or(refused, errNotServed)
		}
		return err
	}
	if edited && refused == nil {
		r.events.Emit(xrd, compose.Event{Reason: reasonRestart, Message: "Applied the edited definition to the running controllers"})
	}
	status.Controllers.CompositeResourceTypeRef = xpv1.TypeReferenceTo(kind.GVK)
	status.SetConditions(xpv1.WatchingComposite().WithObservedGeneration(xrd.Generation))
	return refused
}

// namesRefused says why a CRD will never be established, if that is known.
func namesRefused(crd *extv1.CustomResourceDefinition) error {
	for _, c := range crd.Status.Conditions {
		if c.Type == extv1.NamesAccepted && c.Status == extv1.ConditionFalse {
			return fmt.Errorf("the API server refuses the CRD's names: %s; change spec.names", c.Message)
		}
	}
	return nil
}

// report writes the status if it differs, and then says what went wrong.
func (r *reconciler) report(ctx context.Context, xrd *xpv1.CompositeResourceDefinition, status *xpv1.CompositeResourceDefinitionStatus, outcome error) error {
	f, ok := errors.AsType[failure](outcome)
	if !ok {
		f = failure{reasonEstablish, outcome}
	}
	// Upstream has no Synced condition here, so it appears with the first error.
	if outcome != nil {
		synced := corev2.ReconcileError(errors.New(events.Shorten(f.Error()))).WithObservedGeneration(xrd.Generation)
		status.SetConditions(synced)
		if !meta.WasDeleted(xrd) && (r.kinds.get(xrd.Name) == nil || status.GetCondition(xpv1.TypeEstablished).Status != corev1.ConditionTrue) {
			synced.Type = xpv1.TypeEstablished
			status.SetConditions(synced)
		}
	} else if status.GetCondition(corev2.TypeSynced).Status == corev1.ConditionFalse {
		status.SetConditions(corev2.ReconcileSuccess().WithObservedGeneration(xrd.Generation))
	}
	if equality.Semantic.DeepEqual(&xrd.Status, status) || !meta.FinalizerExists(xrd, finalizer) {
		return nil
	}
	xrd.Status = *status
	if err := r.client.Status().Update(ctx, xrd); err != nil {
		return client.IgnoreNotFound(fmt.Errorf("cannot update the XRD's status: %w", err))
	}
	if outcome != nil {
		r.events.Emit(xrd, compose.Event{Warning: true, Reason: f.reason, Message: f.Error()})
	}
	return nil
}
