package vsphere

// Entries counts what an idle driver keeps about nodes.
func Entries(d *Driver) int {
	count := len(d.nodes.places.entries)
	for _, vc := range d.vcenters {
		count += len(vc.watch.members) + len(vc.memory.machines.entries) + len(vc.tasks.waiters) + len(vc.tasks.abandoned.entries)
		count += len(vc.strays.vms.entries)
	}
	return count
}
