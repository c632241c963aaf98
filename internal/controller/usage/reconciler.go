package usage

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/keymutex"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/stillplane/stillplane/internal/watch"
)

// conflictDelay lets the cache catch up with the write that overtook ours.
const conflictDelay = 500 * time.Millisecond

type reconciler struct {
	hub            *watch.Hub
	index          *index
	enqueue        func(key)
	events         record.EventRecorder
	restrictEvents bool

	// locks are by the used object's name. Without them a Usage could find the
	// label in place and turn Ready, while another that has not seen it yet
	// removes the label and replays a deletion.
	locks keymutex.KeyMutex

	mu     sync.Mutex
	states map[key]*state
}

// A state lasts as long as its Usage.
type state struct {
	sub *watch.Subscriber
	// reported is the last event's message, while its cause lasts.
	reported string
}

// A pass is one look at a Usage.
type pass struct {
	*reconciler
	*state
	u *usage
}

// A failure is an error with the reason for its event.
type failure struct {
	reason string
	error
}

func (f failure) Unwrap() error { return f.error }

// A watched error needs no retry: a watch reports when its cause is gone.
type watched struct{ error }

func (w watched) Unwrap() error { return w.error }

func watchedf(format string, args ...any) error { return watched{fmt.Errorf(format, args...)} }

func (r *reconciler) Reconcile(ctx context.Context, k key) (reconcile.Result, error) {
	if err := r.index.ready(ctx); err != nil {
		return reconcile.Result{}, err
	}
	u, err := r.index.refresh(k)
	if u == nil || u.terminating() && !u.finalized() {
		r.forget(k)
		return reconcile.Result{}, err
	}

	p := &pass{reconciler: r, state: r.stateOf(k), u: u}
	p.sub.Begin()
	if u.terminating() {
		err = p.release(ctx)
	} else {
		err = p.establish(ctx)
	}
	return p.conclude(err)
}

func (p *pass) conclude(err error) (reconcile.Result, error) {
	_, wakes := errors.AsType[watched](err)
	// Not IsConflict, which would also take in a webhook's refusal.
	if reason := apierrors.ReasonForError(err); !wakes && (reason == metav1.StatusReasonConflict || reason == metav1.StatusReasonNotFound) {
		return reconcile.Result{RequeueAfter: conflictDelay}, nil
	}
	if f, ok := errors.AsType[failure](err); ok {
		p.report(corev1.EventTypeWarning, f.reason, f.Error())
	}
	if err != nil && !wakes {
		return reconcile.Result{}, err
	}
	p.sub.Settle()
	return reconcile.Result{}, nil
}

// report records an event, unless it repeats the last one.
func (p *pass) report(eventType, reason, message string) {
	ns := p.u.GetNamespace()
	if p.reported == message || p.restrictEvents && (ns == "" || ns == metav1.NamespaceDefault) {
		return
	}
	p.reported = message
	p.events.Event(p.u.Unstructured, eventType, reason, message)
}

func (r *reconciler) stateOf(k key) *state {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.states[k] == nil {
		r.states[k] = &state{sub: r.hub.Subscribe(func(watch.Event) { r.enqueue(k) })}
	}
	return r.states[k]
}

func (r *reconciler) forget(k key) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.states[k]; s != nil {
		s.sub.Close()
		delete(r.states, k)
	}
}

func (p *pass) lockUsed() (unlock func()) {
	name := p.u.of.Name
	p.locks.LockKey(name)
	return func() { _ = p.locks.UnlockKey(name) } // It never fails.
}
