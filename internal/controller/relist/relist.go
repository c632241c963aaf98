// Package relist closes a gap in client-go's informers. An object that comes and
// goes while a watch is down is in neither the old list nor the new, so it causes
// no event, and a controller that created it would never learn that it is gone.
package relist

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	apimeta "k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

// gathering lets the lists of several kinds share a pass, and a streamed list
// take its snapshot, which it does just after it has begun to answer.
const gathering = time.Second

// An Alarm rings when an informer of one cache has had to list again.
type Alarm struct {
	mu        sync.Mutex
	listeners []func()
}

// NewInformer is for the cache's option of that name.
func (a *Alarm) NewInformer(lw toolscache.ListerWatcher, kind runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
	inner := toolscache.ToListerWatcherWithContext(lw)
	var lists atomic.Int64
	note := func(began bool) {
		if began && lists.Add(1) > 1 {
			a.ring()
		}
	}
	return toolscache.NewSharedIndexInformer(&toolscache.ListWatch{
		ListWithContextFunc: func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
			list, err := inner.ListWithContext(ctx, o)
			note(err == nil && o.Continue == "")
			return list, err
		},
		WatchFuncWithContext: func(ctx context.Context, o metav1.ListOptions) (watch.Interface, error) {
			w, err := inner.WatchWithContext(ctx, o)
			note(err == nil && ptr.Deref(o.SendInitialEvents, false))
			return w, err
		},
	}, kind, resync, indexers)
}

func (a *Alarm) ring() {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, listener := range a.listeners {
		// It reads the cache, which may be waiting for the very informer that rings.
		go listener()
	}
}

// Source gives a pass to each cached object of a kind whenever the Alarm rings.
func (a *Alarm) Source(cache client.Reader, list client.ObjectList) source.Source {
	return a.SourceOf(func(ctx context.Context) []string { return Names(ctx, cache, list) })
}

// SourceOf gives a pass to each of some names whenever the Alarm rings.
func (a *Alarm) SourceOf(names func(context.Context) []string) source.Source {
	return source.Func(func(ctx context.Context, q workqueue.TypedRateLimitingInterface[reconcile.Request]) error {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.listeners = append(a.listeners, func() {
			for _, name := range names(ctx) {
				q.AddAfter(reconcile.Request{NamespacedName: client.ObjectKey{Name: name}}, gathering)
			}
		})
		return nil
	})
}

// Names returns the names of the cached objects of a list's kind.
func Names(ctx context.Context, cache client.Reader, list client.ObjectList) (names []string) {
	all := list.DeepCopyObject().(client.ObjectList)
	// A cached list fails only while shutting down.
	_ = cache.List(ctx, all, client.UnsafeDisableDeepCopy)
	items, _ := apimeta.ExtractList(all)
	for _, item := range items {
		names = append(names, item.(client.Object).GetName())
	}
	return names
}
