// Package steady is the frame of the package, activation and RBAC controllers:
// a pass over one object that writes only what differs, and says each thing once.
package steady

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"github.com/crossplane/crossplane-runtime/v2/pkg/meta"
	xpv2 "github.com/crossplane/crossplane/apis/v2/core/v2"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

const (
	// afterConflict gives the cache time to learn of the write that won.
	afterConflict = 200 * time.Millisecond
	passTimeout   = 20 * time.Minute
)

// A Loop is a controller of one cluster-scoped kind.
type Loop[T client.Object] struct {
	Name    string
	Workers int
	New     func() T

	// Pass sets status in memory, and the Loop stores it.
	Pass func(context.Context, T) error
	// Gone, if set, is the pass over an object that does not exist.
	Gone func(ctx context.Context, name string) error
	// Poll, if set, says when to follow a good pass with another; 0 is never.
	Poll func(T) time.Duration

	// Reason is that of the Warning event for an error that names none.
	Reason string
	// Observer marks a Loop over a kind whose status and pausing are another's.
	Observer bool

	env    *Env
	events record.EventRecorder
	// By object name: the resource version that the last pass left, and its error.
	versions, warned sync.Map
}

// Start adds the Loop to the manager.
func (l *Loop[T]) Start(env *Env, sources ...source.Source) error {
	l.env, l.events = env, env.Recorder(l.Name)
	all, err := env.afterRelist(l.New())
	if err != nil {
		return fmt.Errorf("cannot set up controller %s: %w", l.Name, err)
	}
	c, err := controller.New(l.Name, env.Manager, controller.Options{
		Reconciler:              l,
		MaxConcurrentReconciles: l.Workers,
		ReconciliationTimeout:   passTimeout,
		RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](time.Second, time.Minute),
	})
	for _, s := range append(sources, all) {
		if err == nil {
			err = c.Watch(s)
		}
	}
	if err != nil {
		return fmt.Errorf("cannot set up controller %s: %w", l.Name, err)
	}
	return nil
}

// Reconcile makes one pass.
func (l *Loop[T]) Reconcile(ctx context.Context, req reconcile.Request) (reconcile.Result, error) {
	o, err := l.get(ctx, req.NamespacedName)
	if apierrors.IsNotFound(err) {
		l.versions.Delete(req.Name)
		l.warned.Delete(req.Name)
		if l.Gone == nil {
			return reconcile.Result{}, nil
		}
		if err := l.Gone(ctx, req.Name); !IsOvertaken(err) {
			return reconcile.Result{}, err
		}
		return reconcile.Result{RequeueAfter: afterConflict}, nil
	}
	if err != nil {
		return reconcile.Result{}, err
	}

	var unsaved error
	if l.Observer {
		err = l.Pass(ctx, o)
	} else {
		before := clone(o)
		err = l.passUnlessPaused(ctx, o)
		unsaved = l.storeStatus(ctx, before, o)
	}
	if IsOvertaken(err) || IsOvertaken(unsaved) {
		return reconcile.Result{RequeueAfter: afterConflict}, nil
	}
	l.warn(o, err)
	if err = errors.Join(retryable(err), unsaved); err != nil || l.Poll == nil || meta.IsPaused(o) {
		return reconcile.Result{}, err
	}
	return reconcile.Result{RequeueAfter: l.Poll(o)}, nil
}

// get never returns an object older than the one that the last pass left.
func (l *Loop[T]) get(ctx context.Context, key client.ObjectKey) (T, error) {
	o := l.New()
	if err := l.env.Client.Get(ctx, key, o); err != nil {
		return o, err
	}
	if last, ok := l.versions.Load(key.Name); ok {
		if order, err := resourceversion.CompareResourceVersion(o.GetResourceVersion(), last.(string)); err == nil && order < 0 {
			o = l.New()
			return o, l.env.Live.Get(ctx, key, o)
		}
	}
	return o, nil
}

func (l *Loop[T]) passUnlessPaused(ctx context.Context, o T) error {
	if meta.IsPaused(o) {
		// What was created paused is someone else's to run, status and all.
		if len(*conditionsOf(o)) > 0 {
			Set(o, xpv2.ReconcilePaused().WithMessage("Paused by the annotation "+meta.AnnotationKeyReconciliationPaused))
		}
		return nil
	}
	if Get(o, xpv2.TypeSynced).Reason == xpv2.ReasonReconcilePaused {
		Unset(o, xpv2.TypeSynced)
	}
	return l.Pass(ctx, o)
}

func (l *Loop[T]) storeStatus(ctx context.Context, before, o T) error {
	defer func() { l.versions.Store(o.GetName(), o.GetResourceVersion()) }()
	if equality.Semantic.DeepEqual(statusOf(before).Interface(), statusOf(o).Interface()) {
		return nil
	}
	base := clone(o)
	statusOf(base).Set(statusOf(before))
	if err := l.env.Client.Status().Patch(ctx, o, client.MergeFromWithOptions(base, client.MergeFromWithOptimisticLock{})); client.IgnoreNotFound(err) != nil {
		return fmt.Errorf("cannot store the status: %w", err)
	}
	return nil
}

// warn records an error as an event, if it is news.
func (l *Loop[T]) warn(o T, err error) {
	if err == nil {
		l.warned.Delete(o.GetName())
		return
	}
	if last, _ := l.warned.Swap(o.GetName(), err.Error()); last == err.Error() {
		return
	}
	reason := l.Reason
	if r, ok := errors.AsType[reasoned](err); ok {
		reason = r.reason
	}
	l.events.Event(o, corev1.EventTypeWarning, reason, Brief(err))
}

// Overtaken returns the error of a pass whose object has changed meanwhile.
func Overtaken(o client.Object) error {
	return apierrors.NewConflict(schema.GroupResource{}, o.GetName(), errors.New("it has changed"))
}

// IsOvertaken reports whether a write lost to another. That is no failure: the
// pass is made again.
func IsOvertaken(err error) bool { return apierrors.IsConflict(err) }

type reasoned struct {
	error
	reason string
}

func (r reasoned) Unwrap() error { return r.error }

// Because gives an error the reason of its Warning event.
func Because(reason string, err error) error { return reasoned{err, reason} }

type awaited struct{ error }

func (a awaited) Unwrap() error { return a.error }

// Await marks an error that only a watched change can end, so it is not retried.
func Await(err error) error { return awaited{err} }

// retryable returns err unless all its causes are awaited.
func retryable(err error) error {
	for cause := err; cause != nil; cause = errors.Unwrap(cause) {
		switch c := cause.(type) { //nolint:errorlint // This is the unwrapping.
		case awaited:
			return nil
		case interface{ Unwrap() []error }:
			for _, each := range c.Unwrap() {
				if retryable(each) != nil {
					return err
				}
			}
			return nil
		}
	}
	return err
}

func clone[T client.Object](o T) T { return o.DeepCopyObject().(T) }

func statusOf(o client.Object) reflect.Value { return reflect.ValueOf(o).Elem().FieldByName("Status") }
