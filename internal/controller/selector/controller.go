package selector

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	xpv1 "github.com/crossplane/crossplane/apis/v2/apiextensions/v1"
	corev2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/compose"
	"github.com/stillplane/stillplane/internal/events"
	"github.com/stillplane/stillplane/internal/queue"
	"github.com/stillplane/stillplane/internal/spin"
	"github.com/stillplane/stillplane/internal/watch"
)

const (
	// workers is enough to hide the API server's latency; no function runs here.
	workers = 16

	writeTimeout = 30 * time.Second
)

// An Assignment puts an XR in the care of one Composition's controller.
type Assignment struct {
	Composition, Revision string
	Priority              queue.Priority

	// Deleting is set if the XR is to be torn down.
	Deleting bool

	// Held is set while the selection is not stored because something keeps
	// undoing it. Episodes then say what.
	Held     bool
	Episodes []spin.Record
}

// A Controller is the selector of one XR kind.
type Controller struct {
	Catalog  Catalog
	Policies *spin.Policies
	Events   *events.Recorder
	Log      logr.Logger

	// XRD returns the definition in force.
	XRD func() *xpv1.CompositeResourceDefinition

	// Assign is called whenever an XR may need composing, and Release when it
	// must not be composed.
	Assign  func(types.NamespacedName, Assignment)
	Release func(types.NamespacedName)

	queue *queue.Queue[types.NamespacedName]

	mu  sync.Mutex
	xrs map[types.NamespacedName]*state
}

// A state belongs to the worker that has its XR.
type state struct {
	// composition is empty while there is no selection. It is guarded by mu.
	composition string

	version  string
	failures int
	timer    *time.Timer
	tracker  *spin.Tracker
}

// New completes a controller, after which it accepts work.
func New(c *Controller) *Controller {
	c.queue, c.xrs = queue.New[types.NamespacedName](), map[types.NamespacedName]*state{}
	return c
}

// Notify takes in a change to an XR.
func (c *Controller) Notify(e watch.Event) {
	if e.Initial && !unanswered(e.New) {
		c.queue.Add(e.Name, queue.Low)
	} else {
		c.queue.Add(e.Name, queue.High)
	}
}

// unanswered reports whether an XR was created, edited or deleted while no core ran.
func unanswered(xr *unstructured.Unstructured) bool {
	return !slices.ContainsFunc(apply.Conditions(xr), func(c corev2.Condition) bool {
		return c.Type == corev2.TypeSynced && c.ObservedGeneration == xr.GetGeneration()
	})
}

// Reconsider selects again for the XRs that a change to the named Composition,
// or to its revisions, may concern. With no name it does so for all.
func (c *Controller) Reconsider(composition string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for name, s := range c.xrs {
		if composition == "" || s.composition == "" || s.composition == composition {
			c.queue.Add(name, queue.Normal)
		}
	}
}

// Run works until ctx is done.
func (c *Controller) Run(ctx context.Context, xrs *watch.Informer) {
	c.queue.Run(ctx, queue.NewScheduler(workers), func(name types.NamespacedName, priority queue.Priority, _ *queue.Slot) {
		xr := xrs.Cached(name)
		s := c.begin(name, xr != nil)
		if xr == nil {
			c.Release(name)
			return
		}
		ctx, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		p := &pass{Controller: c, state: s, informer: xrs, xr: xr, priority: priority}
		c.finish(name, s, p.reconcile(ctx), p.due)
	})
	for name := range c.xrs {
		c.begin(name, false)
	}
}

// begin forgets the XR's Composition before the pass reads anything, so that
// Reconsider cannot overlook an XR that is in the middle of moving.
func (c *Controller) begin(name types.NamespacedName, exists bool) *state {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := c.xrs[name]
	if s == nil {
		s = &state{}
	}
	if s.timer != nil {
		s.timer.Stop()
	}
	if s.composition = ""; exists {
		c.xrs[name] = s
	} else {
		delete(c.xrs, name)
	}
	return s
}

func (c *Controller) finish(name types.NamespacedName, s *state, err error, due time.Time) {
	switch {
	case err == nil:
		s.failures = 0
	case apply.Overtaken(err):
		// The change that we lost to is on its way through the watch.
	default:
		c.Log.V(1).Info("Cannot select; will retry", "xr", name, "error", err.Error())
		due = time.Now().Add(Backoff(s.failures))
		s.failures++
	}
	if !due.IsZero() {
		s.timer = time.AfterFunc(time.Until(due), func() { c.queue.Add(name, queue.Normal) })
	}
}

// Backoff is how long an XR waits after failing that many times before.
func Backoff(failures int) time.Duration {
	return min(time.Second<<min(failures, 5), 30*time.Second)
}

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
	// A bare 404 says that the version is not served, and no event would follow it.
	if apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err) {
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
