package revision

import (
	"context"
	"fmt"
	"strings"
	"sync"

	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	v1 "github.com/stillplane/stillplane/apis/apiextensions/v1"
	"github.com/stillplane/stillplane/internal/compose"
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
	comp, revs, err := read(ctx, from, key.Name)
	switch {
	case comp == nil:
		return plan{}, err
	case comp.DeletionTimestamp != nil:
		return plan{}, nil
	case err != nil:
		return plan{}, h.warn(comp, reasonCreate, err)
	}
	p, err := newPlan(comp, revs)
	if err != nil {
		// Only a change to a revision can help, and that is watched.
		return plan{}, reconcile.TerminalError(h.warn(comp, reasonUpdate, err))
	}
	return p, nil
}

// read returns a Composition, if that much succeeds, and the revisions that
// carry its name.
func read(ctx context.Context, from client.Reader, name string) (*v1.Composition, []v1.CompositionRevision, error) {
	comp, revs := &v1.Composition{}, &v1.CompositionRevisionList{}
	if err := from.Get(ctx, client.ObjectKey{Name: name}, comp); err != nil {
		return nil, nil, fmt.Errorf("cannot get Composition: %w", err)
	}
	if err := from.List(ctx, revs, client.MatchingLabels{xpv1.LabelCompositionName: name}); err != nil {
		return comp, nil, fmt.Errorf("cannot list CompositionRevisions: %w", err)
	}
	return comp, revs.Items, nil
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
		if fields := ignored(&comp.Spec); len(fields) > 0 {
			h.events.Event(comp, corev1.EventTypeWarning, compose.ReasonIgnored, "These have no effect: "+strings.Join(fields, "; "))
		}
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
