// Package lanes decides which writes run when. Items queue in a lane (a node)
// and leave it in batches, under caps per lane, per group of lanes and overall.
//
// A Scheduler is a plain state machine: it has no lock, clock or goroutine.
package lanes

import (
	"container/heap"
	"container/list"
	"time"
)

// Config holds a scheduler's caps. Zero is no limit.
type Config struct {
	BatchSize      int
	BatchesPerLane int
	ItemsPerLane   int // items running, over all of the lane's batches
	PerGroup       int // batches running
	Overall        int // batches running
	// Gather is how long a lane's first item waits for company.
	Gather time.Duration
}

// headStart puts a lane with urgent items ahead of lanes that have waited up to
// this much longer, so that they go first and yet starve nobody.
const headStart = time.Minute

// Item is one unit of work.
type Item[T any] struct {
	Value T
	// Subject keeps items apart: no batch holds two with the same one.
	Subject string
	// Urgent items leave a lane first; within each kind, the lowest Rank does.
	Urgent bool
	Rank   uint64

	lane  *lane[T]
	place *list.Element
}

// Batch is a set of items that run together on one lane.
type Batch[T any] struct {
	Values []T

	lane    *lane[T]
	refused map[*width]bool // the caps that this batch has narrowed
	yielded bool
}

// Scheduler hands out batches.
type Scheduler[T any] struct {
	config    Config
	lanes     map[string]*lane[T]
	groups    map[string]*group[T]
	overall   width
	gathering laneHeap[T]
	ready     laneHeap[T]
	sequence  uint64
}

type lane[T any] struct {
	name           string
	group          *group[T]
	urgent, normal list.List // of *Item, by Rank
	since          time.Time // when it last went from empty to not
	batches, items int       // running
	// listed means that the lane is in exactly one heap. It may have emptied or
	// filled its caps since, so it is checked again on the way out.
	listed   bool
	at       time.Time // heap order
	sequence uint64    // breaks ties
}

type group[T any] struct {
	name   string
	width  width
	lanes  int
	parked laneHeap[T] // ready but for the group's cap
}

// New returns an empty scheduler.
func New[T any](config Config) *Scheduler[T] {
	return &Scheduler[T]{
		config:  config,
		lanes:   map[string]*lane[T]{},
		groups:  map[string]*group[T]{},
		overall: width{limit: config.Overall},
	}
}

// Push queues an item. A lane stays in the group that it had when it became
// busy; the empty group has no cap.
func (s *Scheduler[T]) Push(laneName, groupName string, item *Item[T], now time.Time) {
	l := s.lanes[laneName]
	if l == nil {
		l = &lane[T]{name: laneName, group: s.group(groupName)}
		l.group.lanes++
		s.lanes[laneName] = l
	}
	if l.empty() {
		l.since = now
	}
	queue := l.queue(item)
	before := queue.Back()
	for before != nil && before.Value.(*Item[T]).Rank > item.Rank {
		before = before.Prev()
	}
	item.lane = l
	if before == nil {
		item.place = queue.PushFront(item)
	} else {
		item.place = queue.InsertAfter(item, before)
	}
	s.review(l, now)
}

// Remove withdraws a queued item.
func (s *Scheduler[T]) Remove(item *Item[T], now time.Time) {
	item.lane.queue(item).Remove(item.place)
	s.review(item.lane, now)
}

// Next returns a batch that may start, or nil. The caller owes one ItemDone for
// each of its values and then one BatchDone.
func (s *Scheduler[T]) Next(now time.Time) *Batch[T] {
	for len(s.gathering) > 0 && !s.gathering[0].at.After(now) {
		l := heap.Pop(&s.gathering).(*lane[T])
		l.at = now
		if l.urgent.Len() > 0 {
			l.at = now.Add(-headStart)
		}
		heap.Push(&s.ready, l)
	}
	for len(s.ready) > 0 && s.overall.hasRoom(now) {
		l := heap.Pop(&s.ready).(*lane[T])
		if s.runnable(l) && !l.group.width.hasRoom(now) {
			heap.Push(&l.group.parked, l)
			continue
		}
		var batch *Batch[T]
		if s.runnable(l) {
			batch = s.take(l)
		}
		l.listed = false
		s.review(l, now)
		s.unpark(l.group, now)
		if batch != nil {
			return batch
		}
	}
	return nil
}

// Wake returns when Next should be called again, if only time is in the way.
func (s *Scheduler[T]) Wake() (time.Time, bool) {
	if len(s.gathering) == 0 {
		return time.Time{}, false
	}
	return s.gathering[0].at, true
}

// ItemDone frees one item's place in its lane.
func (s *Scheduler[T]) ItemDone(b *Batch[T], now time.Time) {
	b.lane.items--
	s.review(b.lane, now)
}

// BatchDone frees a batch's place in its lane, its group and overall.
func (s *Scheduler[T]) BatchDone(b *Batch[T], now time.Time) {
	s.Yield(b, now)
	b.lane.batches--
	s.review(b.lane, now)
}

// Yield frees a batch's place in its group and overall. It keeps its lane.
func (s *Scheduler[T]) Yield(b *Batch[T], now time.Time) {
	if b.yielded {
		return
	}
	b.yielded = true
	for _, w := range []*width{&b.lane.group.width, &s.overall} {
		w.release(b.refused[w])
	}
	s.unpark(b.lane.group, now)
}

// NarrowGroup records that the server had no room for b in its group.
func (s *Scheduler[T]) NarrowGroup(b *Batch[T], now time.Time) {
	if b.lane.group.name == "" {
		return
	}
	b.narrow(&b.lane.group.width, now)
	// Only narrowed groups outlive their lanes, so sweeping here bounds them.
	for _, g := range s.groups {
		s.dropIfIdle(g, now)
	}
}

// NarrowOverall records that the server had no room for b at all.
func (s *Scheduler[T]) NarrowOverall(b *Batch[T], now time.Time) { b.narrow(&s.overall, now) }

// Narrowed reports whether the batch has narrowed a cap.
func (b *Batch[T]) Narrowed() bool { return len(b.refused) > 0 }

func (b *Batch[T]) narrow(w *width, now time.Time) {
	if b.refused[w] || b.yielded {
		return
	}
	if b.refused == nil {
		b.refused = map[*width]bool{}
	}
	b.refused[w] = true
	w.narrow(now)
}

func (s *Scheduler[T]) group(name string) *group[T] {
	g := s.groups[name]
	if g == nil {
		g = &group[T]{name: name}
		if name != "" {
			g.width.limit = s.config.PerGroup
		}
		s.groups[name] = g
	}
	return g
}

func (s *Scheduler[T]) dropIfIdle(g *group[T], now time.Time) {
	if g.lanes == 0 && !g.width.isNarrowed(now) {
		delete(s.groups, g.name)
	}
}

// review lists a lane that can run, and forgets one that has nothing left.
func (s *Scheduler[T]) review(l *lane[T], now time.Time) {
	switch {
	case l.listed:
	case s.runnable(l):
		s.sequence++
		l.listed, l.at, l.sequence = true, l.since.Add(s.config.Gather), s.sequence
		heap.Push(&s.gathering, l)
	case l.empty() && l.batches == 0:
		delete(s.lanes, l.name)
		l.group.lanes--
		s.dropIfIdle(l.group, now)
	}
}

// unpark moves one lane. Next calls it again for each lane that it takes, so
// that all of a group's room is used.
func (s *Scheduler[T]) unpark(g *group[T], now time.Time) {
	if len(g.parked) > 0 && g.width.hasRoom(now) {
		heap.Push(&s.ready, heap.Pop(&g.parked))
	}
}

func (s *Scheduler[T]) runnable(l *lane[T]) bool {
	return !l.empty() && below(l.batches, s.config.BatchesPerLane) && below(l.items, s.config.ItemsPerLane)
}

func (s *Scheduler[T]) take(l *lane[T]) *Batch[T] {
	batch := &Batch[T]{lane: l}
	subjects := map[string]bool{}
	for _, queue := range []*list.List{&l.urgent, &l.normal} {
		next := queue.Front()
		for next != nil && below(len(batch.Values), s.config.BatchSize) && below(l.items, s.config.ItemsPerLane) {
			item := next.Value.(*Item[T])
			next = next.Next()
			if !subjects[item.Subject] {
				subjects[item.Subject] = true
				queue.Remove(item.place)
				batch.Values = append(batch.Values, item.Value)
				l.items++
			}
		}
	}
	l.batches++
	l.group.width.running++
	s.overall.running++
	return batch
}

func (l *lane[T]) empty() bool { return l.urgent.Len()+l.normal.Len() == 0 }

func (l *lane[T]) queue(item *Item[T]) *list.List {
	if item.Urgent {
		return &l.urgent
	}
	return &l.normal
}

func below(n, limit int) bool { return limit == 0 || n < limit }

// laneHeap implements [heap.Interface].
type laneHeap[T any] []*lane[T]

func (h laneHeap[T]) Len() int      { return len(h) }
func (h laneHeap[T]) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *laneHeap[T]) Push(l any)   { *h = append(*h, l.(*lane[T])) }

func (h laneHeap[T]) Less(i, j int) bool {
	if !h[i].at.Equal(h[j].at) {
		return h[i].at.Before(h[j].at)
	}
	return h[i].sequence < h[j].sequence
}

func (h *laneHeap[T]) Pop() any {
	last := len(*h) - 1
	l := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return l
}
