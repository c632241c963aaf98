package selector

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/queue"
	"github.com/stillplane/stillplane/internal/watch"
)

type pass struct {
	*Controller
	*state
	informer *watch.Informer
	xr       *unstructured.Unstructured
	priority queue.Priority
	due      time.Time
}

func (p *pass) reconcile(ctx context.Context) error {
	name := watch.NameOf(p.xr)
	if meta.IsPaused(p.xr) {
		p.Release(name)
		return p.report(ctx, compose.Event{Reason: "ReconciliationPaused", Message: "Reconciliation is paused via the pause annotation"},
			corev2.ReconcilePaused().WithMessage("Reconciliation (including deletion) is paused via the pause annotation"))
	}
	if p.xr.GetResourceVersion() == p.version {
		p.priority = min(p.priority, queue.Normal) // This is the echo of our own write.
	}

	sel, selectErr := p.Catalog.Select(ctx, p.XRD(), p.xr)
	if selectErr == nil && sel.Done(p.xr) {
		p.Release(name)
		return p.finalize(ctx, sel.Events)
	}
	if err := p.checkCache(ctx, sel); err != nil {
		return err
	}
	a, err := p.store(ctx, sel)
	switch {
	case apply.Overtaken(err):
		return err
	case err != nil:
		return errors.Join(err, p.fail(ctx, "InitializeCompositeResource", err))
	case Premature(selectErr, p.failures):
		return selectErr
	case selectErr != nil:
		// This needs no retry: whatever puts it right is watched.
		p.Release(name)
		return p.fail(ctx, reasonSelect, selectErr)
	}
	// Composing cannot wait for the record: the schema may refuse any status
	// that lacks the pipeline's fields.
	if err = p.record(ctx, sel.Deletion); apply.Overtaken(err) {
		return err
	}

	p.mu.Lock()
	// A pinned revision may belong to another Composition than the one named.
	if sel.Revision.Labels[xpv1.LabelCompositionName] == sel.CompositionName {
		p.composition = sel.CompositionName
	}
	p.mu.Unlock()
	a.Composition, a.Revision, a.Priority, a.Deleting = sel.CompositionName, sel.Revision.Name, p.priority, meta.WasDeleted(p.xr)
	p.Assign(name, a)
	return err
}

func (p *pass) patch(ctx context.Context, patch *unstructured.Unstructured) error {
	xr, err := apply.MergePatch(ctx, p.informer.Client(p.xr.GetNamespace()), p.xr, patch.DeepCopy().Object)
	return p.wrote(xr, err)
}

func (p *pass) wrote(xr *unstructured.Unstructured, err error) error {
	if apply.Absent(err) {
		return apierrors.NewConflict(p.informer.Mapping().Resource.GroupResource(), p.xr.GetName(), err)
	}
	if err != nil {
		return err
	}
	p.informer.Record(xr)
	p.xr, p.version = xr, xr.GetResourceVersion()
	return nil
}

func (p *pass) fail(ctx context.Context, reason string, err error) error {
	conditions := []corev2.Condition{corev2.ReconcileError(err)}
	if meta.WasDeleted(p.xr) {
		conditions = append(conditions, corev2.Deleting())
	}
	return p.report(ctx, compose.Event{Warning: true, Reason: reason, Message: err.Error()}, conditions...)
}

// report sets conditions and, if that changes anything, emits the event.
func (p *pass) report(ctx context.Context, e compose.Event, conditions ...corev2.Condition) error {
	status := apply.NewStatus(p.xr)
	status.Set(xpv1.WatchCircuitClosed())
	status.Set(conditions...)
	if !status.Flipped && !status.Moved && !status.Reworded {
		return nil
	}
	if err := p.wrote(status.Request().Send(ctx, p.informer.Client(p.xr.GetNamespace()))); err != nil {
		return fmt.Errorf("cannot update status: %w", err)
	}
	if e.Reason != "" {
		p.Events.Emit(p.xr, e)
	}
	return nil
}
