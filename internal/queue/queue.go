// Package queue runs the work of many small controllers under one ceiling.
//
// A controller-runtime controller starts all of its workers at once and lets
// low priorities starve. Here an idle queue costs one goroutine, and every
// item gets its turn.
package queue

import (
	"container/list"
	"context"
	"sync"

	"k8s.io/client-go/util/workqueue"
)

// A Priority says which work goes first.
type Priority int

// The priorities.
const (
	Low    Priority = iota // Start-up work and audits.
	Normal                 // Events of dependencies, and timers.
	High                   // A user's edit.
)

// One turn in this many goes to the item that has waited longest.
const fairTurn = 4

// A Queue holds each item once, and hands it to one worker at a time.
type Queue[T comparable] struct {
	items workqueue.TypedInterface[T]
	order *order[T]
}

// New returns an empty queue.
func New[T comparable]() *Queue[T] {
	o := &order[T]{wanted: map[T]Priority{}, places: map[T]*list.Element{}}
	return &Queue[T]{order: o, items: workqueue.NewTypedWithConfig(workqueue.TypedQueueConfig[T]{Queue: o})}
}

// Add queues an item, or raises its priority if it is queued already.
func (q *Queue[T]) Add(item T, p Priority) {
	q.order.mu.Lock()
	q.order.wanted[item] = max(q.order.wanted[item], p)
	q.order.notePressure()
	q.order.mu.Unlock()
	q.items.Add(item)
}

// Len returns the number of items waiting.
func (q *Queue[T]) Len() int { return q.items.Len() }

// Run starts a worker for each item, as the scheduler allows. It returns when
// ctx is done and the workers have finished.
func (q *Queue[T]) Run(ctx context.Context, s *Scheduler, work func(item T, p Priority, slot *Slot)) {
	context.AfterFunc(ctx, q.items.ShutDown)
	var workers sync.WaitGroup
	defer workers.Wait()
	for {
		item, shutdown := q.items.Get()
		// A workqueue that is shut down still hands out all that it holds.
		if shutdown || ctx.Err() != nil {
			return
		}
		p := q.order.popped // Only this goroutine pops.
		slot := &Slot{scheduler: s, lane: &q.order.lane, priority: p}
		if slot.await(ctx, "") != nil {
			return
		}
		workers.Go(func() {
			defer q.items.Done(item)
			defer slot.release()
			work(item, p, slot)
		})
	}
}

// order is the storage behind a workqueue: a line for each priority.
type order[T comparable] struct {
	mu     sync.Mutex
	wanted map[T]Priority
	places map[T]*list.Element
	lines  [High + 1]list.List
	ticket uint64
	turns  int
	// last is the item that was popped last, and popped its priority then.
	last   T
	popped Priority
	lane   lane
}

type place[T comparable] struct {
	item     T
	priority Priority
	ticket   uint64
}

func (o *order[T]) Len() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.places)
}

func (o *order[T]) Push(item T) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.push(item)
}

func (o *order[T]) push(item T) {
	o.ticket++
	p := o.wanted[item]
	o.places[item] = o.lines[p].PushBack(place[T]{item, p, o.ticket})
	o.notePressure()
}

// notePressure counts the item last popped, which may still wait for its slot.
func (o *order[T]) notePressure() {
	o.lane.pressed.Store(o.popped > Low || o.wanted[o.last] > Low || len(o.places) > o.lines[Low].Len())
}

func placeOf[T comparable](e *list.Element) place[T] {
	p, _ := e.Value.(place[T])
	return p
}

func (o *order[T]) Touch(item T) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if e := o.places[item]; e != nil && placeOf[T](e).priority < o.wanted[item] {
		o.lines[placeOf[T](e).priority].Remove(e)
		o.push(item)
	}
}

func (o *order[T]) Pop() T {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.turns++
	var next *list.Element
	for p := High; p >= Low; p-- {
		e := o.lines[p].Front()
		if e != nil && (next == nil || o.turns%fairTurn == 0 && placeOf[T](e).ticket < placeOf[T](next).ticket) {
			next = e
		}
	}
	chosen := placeOf[T](next)
	o.lines[chosen.priority].Remove(next)
	delete(o.places, chosen.item)
	delete(o.wanted, chosen.item)
	o.last, o.popped = chosen.item, chosen.priority
	o.notePressure()
	return chosen.item
}
