package pkg

import (
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"
)

func TestEachImageHasItsOwnNameThatFitsAService(t *testing.T) {
	digest, seen := "@sha256:"+strings.Repeat("a", 64), map[string]string{}
	for _, image := range []string{
		"a.io/fn" + digest, "b.io/fn" + digest, "a.io/fn" + digest[:70], "a.io:5000/fn" + digest, "a.io/f_n" + digest, "a.io/f.n" + digest, "a.io/1/2" + digest,
		"a.io/" + strings.Repeat("x", 40) + "/y" + digest, "a.io/" + strings.Repeat("x", 40) + "/z" + digest, "a.io/" + strings.Repeat("9", 200) + digest,
	} {
		name := revisionFor(image)
		if problems := validation.IsDNS1035Label(name); len(problems) > 0 || seen[name] != "" {
			t.Errorf("%s is named %q: %q; that name's other image: %q", image, name, problems, seen[name])
		}
		seen[name] = image
	}
}
