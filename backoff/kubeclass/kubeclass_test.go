package kubeclass_test

import (
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/attachkit/attachkit/backoff"
	"github.com/attachkit/attachkit/backoff/kubeclass"
)

func TestEveryStatus(t *testing.T) {
	for class, statuses := range map[backoff.Class][]int{
		backoff.Conflict:  {409},
		backoff.Throttled: {429},
		backoff.Blocked:   {401, 403},
		backoff.Permanent: {400, 405, 406, 413, 415, 422},
		backoff.Transient: {404, 408, 410, 500, 502, 503, 504},
	} {
		for _, code := range statuses {
			for _, verb := range []string{http.MethodPut, http.MethodPost} {
				err := fmt.Errorf("update: %w", apierrors.NewGenericServerResponse(code, verb, schema.GroupResource{}, "pv", "no", 0, false))
				got := kubeclass.Classify(err)
				if _, delayed := backoff.RetryAfter(got); delayed || backoff.ClassOf(got) != class || !errors.Is(got, err) {
					t.Errorf("%s %d has class %q and delayed = %v, want %q", verb, code, backoff.ClassOf(got), delayed, class)
				}
			}
		}
	}
}

func TestWhatIsKept(t *testing.T) {
	for i, tc := range []struct {
		err   error
		class backoff.Class
		after time.Duration
	}{
		{nil, "", 0},
		{errors.New("plain"), "", 0},
		{apierrors.NewServerTimeout(schema.GroupResource{}, "get", 3), backoff.Transient, 3 * time.Second},
		{backoff.Mark(apierrors.NewTooManyRequests("no", 3), backoff.Blocked), backoff.Blocked, 3 * time.Second},
		{backoff.After(apierrors.NewTooManyRequests("no", 3), time.Hour), backoff.Throttled, time.Hour},
	} {
		got := kubeclass.Classify(tc.err)
		if after, _ := backoff.RetryAfter(got); after != tc.after || backoff.ClassOf(got) != tc.class || !errors.Is(got, tc.err) {
			t.Errorf("%d: %q after %v, want %q after %v", i, backoff.ClassOf(got), after, tc.class, tc.after)
		}
	}
}

func ExampleClassify() {
	err := kubeclass.Classify(apierrors.NewTooManyRequests("slow down", 7))
	after, _ := backoff.RetryAfter(err)
	fmt.Println(backoff.ClassOf(err), after)
	// Output: throttled 7s
}
