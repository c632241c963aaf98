package revision

import (
	"context"
	"fmt"
	"sync"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
)

// Event reasons.
const (
	reasonCreate = "CreateRevision"
	reasonUpdate = "UpdateRevision"
)

// history reconciles Compositions.
type history struct {
	client client.Client
	live   client.Reader
	events record.EventRecorder

	// warned maps a failing Composition's name to its last warning, so that
	// retries repeat no event.
	warned sync.Map
}

func (h *history) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	p, err := h.observe(ctx, h.client, req.NamespacedName)
	if err == nil && !p.empty() {
		// The cache may lack our last revision, whose number would be given out
		// again, or miss that the Composition is orphaning its revisions.
		p, err = h.observe(ctx, h.live, req.NamespacedName)
	}
	if err == nil {
		err = h.write(ctx, p)
	}
	if err == nil || overtaken(err) {
		h.warned.Delete(req.Name)
		return reconcile.Result{}, nil
	}
	return reconcile.Result{}, err
}

func (h *history) observe(ctx context.Context, from client.Reader, key client.ObjectKey) (plan, error) {
	comp := &v1.Composition{}
	if err := from.Get(ctx, key, comp); err != nil {
		return plan{}, fmt.Errorf("cannot get Composition: %w", err)
	}
	if comp.DeletionTimestamp != nil {
		return plan{}, nil
	}
	revs := &v1.CompositionRevisionList{}
	if err := from.List(ctx, revs, client.MatchingLabels{xpv1.LabelCompositionName: comp.Name}); err != nil {
		return plan{}, h.warn(comp, reasonCreate, fmt.Errorf("cannot list CompositionRevisions: %w", err))
	}
	p, err := newPlan(comp, revs.Items)
	if err != nil {
		// Only a change to a revision can help, and that is watched.
		return plan{}, reconcile.TerminalError(h.warn(comp, reasonUpdate, err))
	}
	return p, nil
}

func (h *history) write(ctx context.Context, p plan) error {
	comp := p.composition
	for _, rev := range p.update {
		if err := h.client.Update(ctx, rev); err != nil {
			return h.warn(comp, reasonUpdate, fmt.Errorf("cannot update CompositionRevision %q: %w", rev.Name, err))
		}
	}
	if p.create != nil {
		if err := h.client.Create(ctx, p.create); err != nil {
			return h.warn(comp, reasonCreate, fmt.Errorf("cannot create CompositionRevision %q: %w", p.create.Name, err))
		}
		h.events.Eventf(comp, corev1.EventTypeNormal, reasonCreate, "Created new revision: %d", p.create.Spec.Revision)
	}
	if p.storeMode {
		// Crossplane's CRDs would default an absent mode, each line differently.
		base := client.MergeFromWithOptions(comp.DeepCopy(), client.MergeFromWithOptimisticLock{})
		comp.Spec.Mode = comp.Spec.EffectiveMode()
		if err := h.client.Patch(ctx, comp, base); err != nil {
			return h.warn(comp, reasonUpdate, fmt.Errorf("cannot store the Composition's mode: %w", err))
		}
	}
	return nil
}

// warn records err as an event if it is news, and returns it.
func (h *history) warn(comp *v1.Composition, reason string, err error) error {
	if overtaken(err) {
		return err
	}
	if last, _ := h.warned.Swap(comp.Name, err.Error()); last != err.Error() {
		h.events.Event(comp, corev1.EventTypeWarning, reason, err.Error())
	}
	return err
}
