package batching_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/attachkit/attachkit/batching"
)

var errBad = errors.New("bad key")

func upTo(n int) []int {
	keys := make([]int, n)
	for i := range keys {
		keys[i] = i
	}
	return keys
}

func TestChunksKeepOrderCapAndErrors(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		chunks := batching.Chunks(t.Context(), upTo(55), 10, 2, func(_ context.Context, part []int) (int, error) {
			time.Sleep(time.Second)
			switch part[0] {
			case 10:
				return 0, errBad
			case 20:
				panic("boom")
			}
			return len(part), nil
		})
		if took := time.Since(start); took != 3*time.Second {
			t.Errorf("6 chunks, 2 at a time, took %v", took)
		}
		var values, items []int
		for _, chunk := range chunks {
			values, items = append(values, chunk.Value), append(items, chunk.Items...)
		}
		if !slices.Equal(values, []int{10, 0, 0, 10, 10, 5}) || !slices.Equal(items, upTo(55)) {
			t.Errorf("values %v, items %v", values, items)
		}
		if _, panicked := errors.AsType[*batching.PanicError](chunks[2].Err); !panicked || !errors.Is(chunks[1].Err, errBad) {
			t.Errorf("errors %v and %v", chunks[1].Err, chunks[2].Err)
		}
	})
}

func TestChunksStartNothingAfterCancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	chunks := batching.Chunks(ctx, upTo(3), 1, 1, func(context.Context, []int) (bool, error) {
		cancel()
		return true, nil
	})
	if !chunks[0].Value || chunks[1].Value || !errors.Is(chunks[2].Err, context.Canceled) {
		t.Errorf("got %+v", chunks)
	}
}

func TestChunksWithoutBounds(t *testing.T) {
	size := func(_ context.Context, part []int) (int, error) { return len(part), nil }
	if chunks := batching.Chunks(t.Context(), upTo(7), 0, 0, size); len(chunks) != 1 || chunks[0].Value != 7 {
		t.Errorf("got %+v", chunks)
	}
	if chunks := batching.Chunks(t.Context(), nil, 5, 1, size); len(chunks) != 0 {
		t.Errorf("no items gave %+v", chunks)
	}
}

func TestPages(t *testing.T) {
	for name, test := range map[string]struct {
		next    func(page int) (string, error)
		fetches int
		err     error
	}{
		"ends":    {func(page int) (string, error) { return []string{"a", "b", ""}[page], nil }, 3, nil},
		"fails":   {func(int) (string, error) { return "a", errBad }, 1, errBad},
		"cycles":  {func(page int) (string, error) { return strconv.Itoa(page % 2), nil }, 3, batching.ErrEndlessPages},
		"endless": {func(page int) (string, error) { return strconv.Itoa(page), nil }, 10_000, batching.ErrEndlessPages},
	} {
		fetches, want := 0, ""
		err := batching.Pages(t.Context(), func(_ context.Context, token string) (next string, err error) {
			if token != want {
				t.Errorf("%s: got token %q, want %q", name, token, want)
			}
			want, err = test.next(fetches)
			fetches++
			return want, err
		})
		if fetches != test.fetches || !errors.Is(err, test.err) {
			t.Errorf("%s: %d fetches, error %v", name, fetches, err)
		}
	}
}

func TestPagesStopAtCancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	fetches := 0
	err := batching.Pages(ctx, func(context.Context, string) (string, error) {
		fetches++
		cancel()
		return "more", nil
	})
	if fetches != 1 || !errors.Is(err, context.Canceled) {
		t.Errorf("%d fetches, error %v", fetches, err)
	}
}
