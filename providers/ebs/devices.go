package ebs

import (
	"hash/fnv"
	"regexp"
	"strings"
	"time"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/volumes"
)

// The names for data volumes. The root's names are left out, and so is xvdc*,
// which Windows images give to instance store. The spare ones are those that
// people and images tend to choose, so they come last.
var (
	usualDevices = append(append(deviceRange("/dev/xvda", 'a', 'z'), deviceRange("/dev/xvdb", 'a', 'z')...), deviceRange("/dev/xvdd", 'a', 'x')...)
	spareDevices = append(append(deviceRange("/dev/xvd", 'b', 'z'), deviceRange("/dev/sd", 'b', 'z')...), "/dev/sda2")

	devicePattern = regexp.MustCompile(`^(/dev/)?(sd[a-z][0-9]{0,2}|xvd[a-z]{1,2})$`)
)

func deviceRange(prefix string, first, last rune) []string {
	var names []string
	for letter := first; letter <= last; letter++ {
		names = append(names, prefix+string(letter))
	}
	return names
}

const rootSlot = "a"

// slotOf returns what two names for one attachment point have in common: "sdb"
// and "/dev/xvdb" are one, and so are the root's "/dev/sda1" and "/dev/xvda".
func slotOf(device string) string {
	slot := strings.TrimPrefix(device, "/dev/")
	if rest, ok := strings.CutPrefix(slot, "xvd"); ok {
		slot = rest
	} else {
		slot = strings.TrimPrefix(slot, "sd")
	}
	if slot == rootSlot+"1" {
		return rootSlot
	}
	return slot
}

func isDataDevice(device string) bool {
	return devicePattern.MatchString(device) && slotOf(device) != rootSlot
}

// candidates orders the names for a volume. Each volume starts somewhere else,
// so that two processes seldom pick the same name, and a restarted one seldom
// picks the name that was freed last. The stride steps over runs of hidden names.
func candidates(volumeID string) []string {
	const stride = 29 // Shares no factor with len(usualDevices).
	hash := fnv.New32a()
	_, _ = hash.Write([]byte(volumeID))
	start := int(hash.Sum32() % uint32(len(usualDevices)))
	names := make([]string, 0, len(usualDevices)+len(spareDevices))
	for n := range usualDevices {
		names = append(names, usualDevices[(start+n*stride)%len(usualDevices)])
	}
	return append(names, spareDevices...)
}

// unknownOutcomeHold is how long a name stays reserved for an attach that was
// sent and never seen.
const unknownOutcomeHold = 10 * time.Minute

// slotUse is the history of one attachment point.
type slotUse struct {
	used        time.Time
	quarantined bool

	// The slot is reserved for volume, as device, while an attach is in flight
	// and until heldUntil.
	volume, device string
	inFlight       bool
	heldUntil      time.Time
}

func (u *slotUse) reserved(now time.Time) bool { return u.inFlight || now.Before(u.heldUntil) }

// preferredTo puts quarantined slots last, and then the least recently used first.
func (u *slotUse) preferredTo(other *slotUse) bool {
	if u.quarantined != other.quarantined {
		return other.quarantined
	}
	return u.used.Before(other.used)
}

func (n *nodeLedger) slot(device string) *slotUse {
	slot := slotOf(device)
	if n.slots[slot] == nil {
		if n.slots == nil {
			n.slots = map[string]*slotUse{}
		}
		n.slots[slot] = &slotUse{}
	}
	return n.slots[slot]
}

// reserve picks a device name for a volume, or takes the wanted one. A name that
// is still reserved for the volume is used again, so that it has one name
// whichever of two requests EC2 acts on. The caller must call unreserve.
func (l *ledger) reserve(i *instance, volumeID, wanted string) (string, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	n := l.nodes.findOrAdd(i.id, now)
	taken := map[string]bool{}
	for _, a := range i.attachments {
		taken[slotOf(a.device)] = true
		n.slot(a.device).used = now
	}
	device := wanted
	for slot, use := range n.slots {
		switch {
		case !use.reserved(now):
		case use.volume != volumeID:
			taken[slot] = true
		case device == "":
			device = use.device
		}
	}
	if device == "" {
		device = n.leastRecentlyUsed(volumeID, taken)
	}
	if device == "" {
		return "", volumes.NewError(volumes.ErrNodeFull, "every device name is in use", nil)
	}
	use := n.slot(device)
	if use.reserved(now) && use.volume != volumeID {
		return "", problem(backoff.Conflict, "device %s is reserved for %s", device, use.volume)
	}
	use.volume, use.device, use.inFlight = volumeID, device, true
	return device, nil
}

func (n *nodeLedger) leastRecentlyUsed(volumeID string, taken map[string]bool) string {
	var best string
	var bestUse *slotUse
	for _, device := range candidates(volumeID) {
		switch use := n.slots[slotOf(device)]; {
		case taken[slotOf(device)]:
		case use == nil:
			return device
		case bestUse == nil || use.preferredTo(bestUse):
			best, bestUse = device, use
		}
	}
	return best
}

func (l *ledger) updateSlot(node, device string, update func(use *slotUse, now time.Time)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	update(l.nodes.findOrAdd(node, now).slot(device), now)
}

// unreserve ends a request's claim on a name. If the request may take effect,
// the name stays reserved until settle, or for unknownOutcomeHold.
func (l *ledger) unreserve(node, device string, mayTakeEffect bool) {
	l.updateSlot(node, device, func(use *slotUse, now time.Time) {
		use.inFlight = false
		if mayTakeEffect {
			use.used, use.heldUntil = now, now.Add(unknownOutcomeHold)
		}
	})
}

// settle records that a volume was seen to take a name, or to leave it.
func (l *ledger) settle(node, device, volumeID string) {
	l.updateSlot(node, device, func(use *slotUse, now time.Time) {
		use.used = now
		if use.volume == volumeID {
			use.heldUntil = time.Time{}
		}
	})
}

// quarantine makes a name that clashed or stuck the last to be picked.
func (l *ledger) quarantine(node, device, volumeID string) {
	l.settle(node, device, volumeID)
	l.updateSlot(node, device, func(use *slotUse, _ time.Time) { use.quarantined = true })
}
