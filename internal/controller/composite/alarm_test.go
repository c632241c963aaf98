package composite

import (
	"testing"
	"time"
)

func TestPatience(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		after aftermath
		want  time.Duration
	}{
		"no create":          {aftermath{}, time.Second},
		"quick creates":      {aftermath{creating: 20 * ms}, 500 * ms},
		"slow, but reported": {aftermath{creating: time.Second}, time.Second},
		"slow":               {aftermath{creating: 300 * ms, unreported: true}, 1600 * ms},
		"very slow":          {aftermath{creating: time.Minute, unreported: true}, 4 * time.Second},
	} {
		if got := c.after.patience(); got != c.want {
			t.Errorf("%s: patience is %s, want %s", name, got, c.want)
		}
	}
}
