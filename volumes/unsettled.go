package volumes

// unsettledWrite is a write by this client that a read may not show yet.
type unsettledWrite struct {
	action Action
	key    VolumeKey
	id     VolumeID
}

// settledWrite is an entry in the log of writes that have ceased to be unsettled.
// The writer holds only the last entry, and a read holds the one at its start, so
// the log is never longer than the oldest read needs.
type settledWrite struct {
	unsettledWrite
	node NodeKey
	next *settledWrite // set once, under writer.mu
}

func (op *operation) asUnsettled() unsettledWrite {
	return unsettledWrite{op.intent.Action, op.intent.Volume, op.volumeID}
}

// setCommitted keeps unsettled, and the read cache, in step with op.committed.
func (w *writer) setCommitted(op *operation, committed bool) {
	if op.committed == committed {
		return
	}
	op.committed = committed
	key := op.place.Key
	w.cache.invalidate(key)
	if committed {
		w.unsettled[key] = append(w.unsettled[key], op)
	} else {
		removeFrom(w.unsettled, key, op)
	}
}

// settle records that whatever op sent has had all the effect that it will have.
func (w *writer) settle(op *operation) {
	if op.committed {
		w.settled.next = &settledWrite{unsettledWrite: op.asUnsettled(), node: op.place.Key}
		w.settled = w.settled.next
		w.setCommitted(op, false)
	}
}

// mark is taken before a read, for findUnsettled.
func (w *writer) mark() *settledWrite {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.settled
}

// findUnsettled notes the writes that may have overturned each read since mark,
// or may yet.
func (w *writer) findUnsettled(reads []nodeRead, mark *settledWrite) {
	w.mu.Lock()
	last := w.settled
	for i := range reads {
		if r := &reads[i]; r.canChange() {
			r.unsettled = nil
			for _, op := range w.unsettled[r.view.Key] {
				r.unsettled = append(r.unsettled, op.asUnsettled())
			}
		}
	}
	w.mu.Unlock()
	if mark == last {
		return
	}

	byNode := map[NodeKey][]*nodeRead{}
	for i := range reads {
		if r := &reads[i]; r.canChange() {
			byNode[r.view.Key] = append(byNode[r.view.Key], r)
		}
	}
	for mark != last {
		mark = mark.next
		for _, r := range byNode[mark.node] {
			r.unsettled = append(r.unsettled, mark.unsettledWrite)
		}
	}
}

func (r *nodeRead) canChange() bool { return r.err == nil && r.view.State != NodeGone }
