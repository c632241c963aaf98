package queue

import (
	"context"
	"sync"
)

// A group is a queue that lasts for as long as it has items.
type group[T comparable] struct {
	*Queue[T]
	size int
	stop context.CancelFunc
}

// RunGrouped is Run with a share of the slots for each group of items, so that
// one group's hung work delays no other. An item's group may change between runs.
func (q *Queue[T]) RunGrouped(ctx context.Context, s *Scheduler, groupOf func(T) string, work func(item T, p Priority, slot *Slot)) {
	context.AfterFunc(ctx, q.items.ShutDown)
	var running sync.WaitGroup
	defer running.Wait()
	var mu sync.Mutex
	groups := map[string]*group[T]{}

	open := func(name string) *group[T] {
		ctx, stop := context.WithCancel(ctx)
		g := &group[T]{Queue: New[T](), stop: stop}
		running.Go(func() {
			g.Run(ctx, s, func(item T, p Priority, slot *Slot) {
				defer q.items.Done(item)
				work(item, p, slot)
				mu.Lock()
				defer mu.Unlock()
				if g.size--; g.size == 0 {
					g.stop()
					delete(groups, name)
				}
			})
		})
		return g
	}
	for {
		item, shutdown := q.items.Get()
		if shutdown || ctx.Err() != nil {
			return
		}
		name := groupOf(item)
		mu.Lock()
		if groups[name] == nil {
			groups[name] = open(name)
		}
		groups[name].size++
		groups[name].Add(item, q.order.popped) // Only this goroutine pops.
		mu.Unlock()
	}
}
