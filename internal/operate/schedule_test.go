package operate

import (
	"math"
	"strings"
	"testing"
	"time"

	opsv1alpha1 "github.com/crossplane/crossplane/apis/v2/ops/v1alpha1"
)

func clock(text string) time.Time {
	t, _ := time.Parse(time.DateTime, "2026-03-01 "+text) // "" is the zero time.
	return t
}

func TestNextSlot(t *testing.T) {
	for name, c := range map[string]struct {
		schedule                string
		deadline                *int64
		last, now, slot, missed string
	}{
		"Ahead":              {"0 * * * *", nil, "10:00:00", "10:30:00", "11:00:00", ""},
		"EarliestOfMany":     {"0 * * * *", nil, "10:00:00", "15:30:00", "11:00:00", ""},
		"JustInTime":         {"0 * * * *", new(int64(60)), "10:00:00", "11:01:00.9", "11:00:00", ""},
		"TooLate":            {"0 * * * *", new(int64(60)), "10:00:00", "11:01:01", "12:00:00", "11:00:00"},
		"LaterOneInTime":     {"0 * * * *", new(int64(60)), "10:00:00", "15:01:00", "15:00:00", "11:00:00"},
		"NoLateness":         {"0 * * * *", new(int64(0)), "10:00:00", "11:00:00.5", "11:00:00", ""},
		"AnyLateness":        {"0 * * * *", new(int64(math.MaxInt64)), "10:00:00", "15:30:00", "11:00:00", ""},
		"IntervalKeepsStep":  {"@every 1h", new(int64(60)), "10:07:00", "15:30:00", "16:07:00", "11:07:00"},
		"IntervalJustInTime": {"@every 1h", new(int64(60)), "10:07:00", "15:08:00", "15:07:00", "11:07:00"},
		"Zone":               {" CRON_TZ=Asia/Tokyo 0 21 * * *\n", nil, "10:00:00", "10:30:00", "12:00:00", ""},
	} {
		s, err := ParseSchedule(opsv1alpha1.CronOperationSpec{Schedule: c.schedule, StartingDeadlineSeconds: c.deadline}, clock(c.now))
		if err != nil {
			t.Fatalf("%s: %v", name, err)
		}
		if slot, missed := s.Next(clock(c.last), clock(c.now)); !slot.Equal(clock(c.slot)) || !missed.Equal(clock(c.missed)) {
			t.Errorf("%s: got slot %v and missed %v, want %q and %q", name, slot, missed, c.slot, c.missed)
		}
	}
}

func TestInvalidSchedules(t *testing.T) {
	for want, spec := range map[string]opsv1alpha1.CronOperationSpec{
		"empty":             {},
		"exactly 5 fields":  {Schedule: "0 0 0 * * *"},
		"above maximum":     {Schedule: "60 * * * *"},
		"five years":        {Schedule: "0 0 30 2 *"},
		"by a space":        {Schedule: "CRON_TZ=UTC"},
		"unknown time zone": {Schedule: "TZ=Nowhere/Town * * * * *"},
		"must be positive":  {Schedule: "@every -1h"},
		"make it 0 or more": {Schedule: "@daily", StartingDeadlineSeconds: new(int64(-1))},
	} {
		if _, err := ParseSchedule(spec, clock("10:00:00")); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", spec.Schedule, err, want)
		}
	}
}
