package gcesim

import (
	"fmt"
	"time"
)

// Quota names a rate quota, by its metric.
type Quota string

// The rate quotas. Each refills at the next minute boundary.
const (
	Reads          Quota = "reads_per_region"
	Writes         Quota = "writes_per_region"
	Waits          Quota = "heavy_weight_read_requests_per_region"
	FilterOverhead Quota = "filtered_list_cost_overhead_per_region"
)

type quotaKey struct {
	project, region string
	quota           Quota
}

type usage struct {
	minute time.Time
	units  int
}

// UseQuota spends some of this minute's quota, as a neighbour in the project would.
func (c *Cloud) UseQuota(project, region string, quota Quota, units int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spend(quotaKey{project, region, quota}, units)
}

// spend adds to this minute's usage, and returns what it was before.
func (c *Cloud) spend(key quotaKey, units int) int {
	used := c.used[key]
	if minute := time.Now().Truncate(time.Minute); !used.minute.Equal(minute) {
		used = usage{minute: minute}
	}
	c.used[key] = usage{used.minute, used.units + units}
	return used.units
}

// charge refuses a request whose quota is used up.
func (c *Cloud) charge(r *request, quota Quota, units int) *apiError {
	limit := c.opts.ReadQuota
	switch quota {
	case Writes:
		limit = c.opts.WriteQuota
	case Waits:
		limit = c.opts.WaitQuota
	case FilterOverhead:
		limit = c.opts.FilterQuota
	}
	if !reached(c.spend(quotaKey{r.project, r.region, quota}, units), limit) {
		return nil
	}
	c.CountThrottle()
	message := fmt.Sprintf("Quota exceeded for quota metric '%s' and limit '%[1]s per minute' of service 'compute.googleapis.com'.", quota)
	return rateLimited(message, "RATE_LIMIT_EXCEEDED", object{
		"service": "compute.googleapis.com", "consumer": "projects/" + r.project,
		"quota_metric": "compute.googleapis.com/" + string(quota), "quota_location": r.region,
	})
}
