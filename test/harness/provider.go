package harness

import (
	"context"
	"fmt"
	"slices"
	"sync"

	kerrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
)

// ReadyPatch is the merge patch with which a provider marks a resource ready.
const ReadyPatch = "status: {conditions: [{type: Ready, status: 'True', reason: Available}]}"

// OnChange calls f with each version of each object, in order, until stop is
// called or the test ends.
func (k Kind) OnChange(f func(Object)) (stop func()) {
	_, stop = k.inform(f)
	return stop
}

func (k Kind) inform(f func(Object)) (store cache.Store, stop func()) {
	e := k.env
	e.T.Helper()
	gvr := k.gvk().GroupVersion().WithResource(k.Plural)
	filter := func(o *metav1.ListOptions) { o.LabelSelector = k.labels }
	informer := dynamicinformer.NewFilteredDynamicInformer(e.suite.client, gvr, k.Namespace, 0, nil, filter).Informer()
	handle := func(obj any) {
		if u, ok := obj.(*unstructured.Unstructured); ok {
			f(u.Object)
		}
	}
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{AddFunc: handle, UpdateFunc: func(_, obj any) { handle(obj) }})
	e.Must(err)
	ctx, cancel := context.WithCancel(e.T.Context())
	var running sync.WaitGroup
	running.Go(func() { informer.RunWithContext(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	e.T.Cleanup(stop)
	e.Eventually(func() error {
		if !informer.HasSynced() {
			return fmt.Errorf("cannot watch %s", k.Plural)
		}
		return nil
	})
	return informer.GetStore(), stop
}

// Provide plays another controller of the kind. Whenever an object changes, it
// sends the merge patch that decide returns, if any, under the kind's manager.
func (k Kind) Provide(decide func(Object) string) (stop func()) {
	k.env.T.Helper()
	queue := workqueue.NewTyped[string]()
	store, stopInformer := k.inform(func(o Object) {
		queue.Add(cache.NewObjectName(o.Str("metadata.namespace"), o.Name()).String())
	})
	var workers sync.WaitGroup
	// As many as core has. With fewer, the provider would lose the race for a busy
	// API server, and answer a resource long after it appears.
	for range 100 {
		workers.Go(func() {
			for key, done := queue.Get(); !done; key, done = queue.Get() {
				item, _, _ := store.GetByKey(key) // An informer's store never fails.
				if u, ok := item.(*unstructured.Unstructured); ok {
					k.In(u.GetNamespace()).answer(u, decide(u.Object))
				}
				queue.Done(key)
			}
		})
	}
	stop = func() {
		stopInformer()
		queue.ShutDown()
		workers.Wait()
	}
	k.env.T.Cleanup(stop)
	return stop
}

// answer makes the patch conditional, so that a stale view sends nothing twice.
// The change behind a conflict brings the object back.
func (k Kind) answer(u *unstructured.Unstructured, patch string) {
	if patch == "" {
		return
	}
	body := &unstructured.Unstructured{Object: k.env.parse("%s", patch)}
	body.SetResourceVersion(u.GetResourceVersion())
	if err := gone(k.patch(u.GetName(), body.Object)); err != nil && !kerrors.IsConflict(err) {
		k.env.T.Errorf("%s cannot patch %s: %v", k.manager, u.GetName(), err)
	}
}

// MarkReady is a provider that marks each resource ready as it appears.
func MarkReady(o Object) string {
	if o.Is(Ready) {
		return ""
	}
	return ReadyPatch
}

// AddTag is a provider that keeps a tag of its own in a Widget's atomic list.
func AddTag(o Object) string {
	tags := o.List("spec.tags")
	if len(tags) != 1 {
		return ""
	}
	return "spec: {tags: " + JSON(append(tags, Object{"key": "theirs"})) + "}"
}

// Record keeps every version of the kind's objects. The function it returns
// gives those seen so far.
func (k Kind) Record() func() []Object {
	k.env.T.Helper()
	var mu sync.Mutex
	var seen []Object
	k.OnChange(func(o Object) {
		mu.Lock()
		defer mu.Unlock()
		seen = append(seen, o)
	})
	return func() []Object {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(seen)
	}
}
