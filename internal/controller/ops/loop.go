package ops

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/go-logr/logr"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/stillplane/stillplane/internal/apply"
	"github.com/stillplane/stillplane/internal/controller/composite"
	"github.com/stillplane/stillplane/internal/metrics"
	"github.com/stillplane/stillplane/internal/queue"
	"github.com/stillplane/stillplane/internal/watch"
)

const (
	passTimeout = 2 * time.Minute

	firstRetry = time.Second
	lastRetry  = time.Minute
)

// errStale ends a pass whose object has changed. The cache knows by then, so the
// next pass follows at once.
var errStale = errors.New("the object has changed")

// A keeper makes the passes over one object, for as long as that exists.
type keeper interface {
	// pass returns when the next is due, if at any set time.
	pass(ctx context.Context, live *unstructured.Unstructured, slot *queue.Slot) (time.Time, error)
	close()
}

// A loop is the controller of one cluster-scoped kind.
type loop struct {
	hub     *watch.Hub
	kind    schema.GroupVersionKind
	keep    func(*unstructured.Unstructured) keeper
	queue   *queue.Queue[string]
	metrics *metrics.Controller
	log     logr.Logger

	// informer is set by listen.
	informer *watch.Informer

	mu    sync.Mutex
	items map[string]*item
}

type item struct {
	keeper
	uid      types.UID
	failures int
	alarm    *time.Timer

	// cancel ends the pass under way. It is guarded by the loop's lock.
	cancel context.CancelFunc
}

func newLoop(engine *composite.Engine, kind schema.GroupVersionKind, keep func(*unstructured.Unstructured) keeper) *loop {
	name := "ops/" + strings.ToLower(kind.GroupKind().String())
	l := &loop{
		hub: engine.Hub, kind: kind, keep: keep, queue: queue.New[string](), items: map[string]*item{},
		metrics: engine.Metrics.Controller(name), log: engine.Log.WithValues("controller", name),
	}
	l.metrics.Started.Inc()
	return l
}

// listen sets the informer before fn can be called.
func (l *loop) listen(fn func(watch.Event)) (stop func()) {
	var release func()
	l.informer, release = l.hub.Listen(watch.Key{GVK: l.kind}, nil)
	defer release()
	_, stop = l.hub.Listen(watch.Key{GVK: l.kind}, fn)
	return stop
}

// ended reports whether an event's object is gone, going or replaced.
func ended(e watch.Event) bool {
	was, is := e.Old(), e.New()
	return is == nil || is.GetDeletionTimestamp() != nil || was != nil && was.GetUID() != is.GetUID()
}

// changed queues a pass for any change but one of status, which only we write.
func (l *loop) changed(e watch.Event) {
	was := e.Old()
	if !ended(e) && was != nil && apply.Content(was.Object) == apply.Content(e.New().Object) {
		return
	}
	if ended(e) && was != nil && was.GetDeletionTimestamp() == nil {
		l.mu.Lock()
		if it := l.items[e.Name.Name]; it != nil && it.uid == was.GetUID() {
			it.cancel()
		}
		l.mu.Unlock()
	}
	l.queue.Add(e.Name.Name, queue.Normal)
}

func (l *loop) run(ctx context.Context, s *queue.Scheduler, groupOf func(name string) string) {
	l.queue.RunGrouped(ctx, s, groupOf, func(name string, _ queue.Priority, slot *queue.Slot) { l.work(ctx, name, slot) })
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, it := range l.items {
		it.alarm.Stop()
		it.close()
	}
}

func (l *loop) work(running context.Context, name string, slot *queue.Slot) {
	ctx, cancel := context.WithTimeoutCause(running, passTimeout, fmt.Errorf("%w after %s", context.DeadlineExceeded, passTimeout))
	defer cancel()
	live := l.informer.Cached(types.NamespacedName{Name: name})
	it := l.item(name, live, cancel)
	if it == nil {
		return
	}
	it.alarm.Stop()
	l.metrics.Active.Inc()
	defer l.metrics.Active.Dec()

	began, result := time.Now(), metrics.ResultSuccess
	var next time.Time
	err := queue.Guard(l.log, types.NamespacedName{Name: name}, func() (err error) {
		next, err = it.pass(ctx, live, slot)
		return err
	})
	switch {
	case errors.Is(err, errStale), errors.Is(ctx.Err(), context.Canceled):
		result, next = metrics.ResultRequeue, began
	case err != nil:
		l.log.V(1).Info("A pass failed", "name", name, "error", err.Error())
		result, next = metrics.ResultError, earliest(next, time.Now().Add(min(firstRetry<<min(it.failures, 10), lastRetry)))
		it.failures++
	default:
		it.failures = 0
	}
	l.metrics.Passed(result, time.Since(began))
	if !next.IsZero() {
		it.alarm.Reset(time.Until(next))
	}
}

// item returns the memory of an object, or nil if that is gone.
func (l *loop) item(name string, live *unstructured.Unstructured, cancel context.CancelFunc) *item {
	l.mu.Lock()
	defer l.mu.Unlock()
	it := l.items[name]
	if it != nil && (live == nil || live.GetUID() != it.uid) {
		it.alarm.Stop()
		it.close()
		delete(l.items, name)
		it = nil
	}
	if live == nil {
		return nil
	}
	if it == nil {
		it = &item{keeper: l.keep(live), uid: live.GetUID(), alarm: time.AfterFunc(lastRetry, func() { l.queue.Add(name, queue.Normal) })}
		l.items[name] = it
	}
	it.cancel = cancel
	return it
}

// earliest takes the zero time for never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func decode[T any](live *unstructured.Unstructured) (*T, error) {
	o := new(T)
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(live.Object, o); err != nil {
		return nil, fmt.Errorf("cannot read %s %q: %w", live.GetKind(), live.GetName(), err)
	}
	return o, nil
}

// storeStatus writes a status, unless the object has it. It fails with errStale if
// the object is no longer as given.
func (l *loop) storeStatus(ctx context.Context, live *unstructured.Unstructured, status any) error {
	want, err := runtime.DefaultUnstructuredConverter.ToUnstructured(status)
	if err != nil {
		return fmt.Errorf("cannot encode the status: %w", err)
	}
	if apply.Equal(want, live.Object["status"]) {
		return nil
	}
	next := live.DeepCopy()
	next.Object["status"] = want
	stored, err := l.informer.Client("").UpdateStatus(ctx, next, metav1.UpdateOptions{FieldManager: apply.ManagerCore})
	if err != nil {
		return l.explain(ctx, live, fmt.Errorf("cannot store the status: %w", err))
	}
	l.informer.Record(stored)
	return nil
}

// explain turns the failure of a conditional write into errStale, if that is the cause.
func (l *loop) explain(ctx context.Context, live *unstructured.Unstructured, err error) error {
	if errors.Is(l.confirm(ctx, live), errStale) {
		return errStale
	}
	return err
}

// confirm asks the API server whether an object is still as given.
func (l *loop) confirm(ctx context.Context, live *unstructured.Unstructured) error {
	now, err := l.informer.Live(ctx, watch.NameOf(live))
	if err == nil && (now == nil || now.GetResourceVersion() != live.GetResourceVersion()) {
		return errStale
	}
	return err
}
