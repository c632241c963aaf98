package render

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/moby/moby/client"

	h "github.com/stillplane/stillplane/test/harness"
)

// Only the test's daemon is asked for it, and that pulls nothing.
const dockerImage = "registry.invalid/function:v1"

const withDocker = "render FILES -a render.crossplane.io/runtime-docker-"

func (p *project) logIn(registry string) {
	p.write("docker/config.json", fmt.Sprintf(`{"auths": {%q: {"auth": %q}}}`, registry, base64.StdEncoding.EncodeToString([]byte("user:password"))))
}

func TestDockerPullsRunsAndRemoves(t *testing.T) {
	p := newProject(t)
	d := p.daemon(everything)
	p.logIn("registry.invalid")
	p.write("functions.yaml", functionDocument("fn", "overridden", "runtime-docker-image: "+dockerImage, "runtime-docker-env: A=1,junk,B=x=y")+
		functionDocument("unused", dockerImage))

	p.equal(p.run("render FILES -rc").output(), p.golden("classic.yaml"))
	p.equal(d.took(), "pull create start remove")
	p.check(d.container(0).config, h.Has("Cmd", []string{"--insecure"}), h.Has("Env", []string{"A=1", "B=x=y"}),
		h.Has("HostConfig.PortBindings", parse(`9443/tcp: [{HostIp: 127.0.0.1, HostPort: ""}]`)))
	auth, err := base64.URLEncoding.DecodeString(d.auth)
	p.must(err)
	p.contains(string(auth), `"username":"user"`, `"password":"password"`)
}

func TestDockerPolicies(t *testing.T) {
	p := newProject(t)
	d := p.daemon(oneWidget)
	p.write("functions.yaml", functionDocument("fn", dockerImage))
	p.run(withDocker+"pull-policy=Never").fails("No such image", "the pull policy is Never")
	p.equal(d.took(), "")
	p.run(withDocker+"image=registry.invalid/missing:v1").fails("functions.yaml:5:", "cannot pull image", "manifest unknown")
	p.equal(d.took(), "pull")

	const named = "name=kept,render.crossplane.io/runtime-docker-"
	for _, c := range [][2]string{
		{"pull-policy=IfNotPresent", "pull create start remove"},
		{"pull-policy=IfNotPresent", "create start remove"},
		{"pull-policy=Always", "pull create start remove"},
		{"pull-policy=Never", "create start remove"},
		{named + "cleanup=Orphan", "create start"},
		{named + "cleanup=Stop", "start stop"},
		{named + "cleanup=Remove", "start remove"},
	} {
		p.run(withDocker + c[0]).output()
		p.equal(c[0]+": "+d.took(), c[0]+": "+c[1])
	}
}

func TestDockerAddresses(t *testing.T) {
	p := newProject(t)
	d := p.daemon(oneWidget, dockerImage)
	p.write("functions.yaml", functionDocument("fn", dockerImage, "runtime-docker-publish-address: 127.0.0.2", "runtime-docker-target: localhost"))
	p.run("render FILES --verbose").output(`function "fn" is at localhost:`)
	p.check(d.container(0).config, h.Has("HostConfig.PortBindings[9443/tcp][0].HostIp", "127.0.0.2"))

	// This daemon has no networks to join.
	p.run(withDocker + "network=ci").fails(`is not on network "ci"`)
	p.check(d.container(1).config, h.Has("HostConfig.NetworkMode", "ci"), h.Has("HostConfig.PortBindings", nil))
	p.equal(d.took(), "create start remove create start remove")
}

func TestDockerStartsFunctionsTogether(t *testing.T) {
	p := newProject(t)
	d := p.daemon(oneWidget, dockerImage)
	var starts sync.WaitGroup
	starts.Add(2)
	d.before = func(verb string) {
		if verb == "start" {
			starts.Done()
			starts.Wait()
		}
	}
	t.Cleanup(func() {
		if t.Failed() {
			starts.Done()
		}
	})
	p.write("composition.yaml", compositionFile+secondStep)
	p.write("functions.yaml", functionDocument("fn", dockerImage)+functionDocument("other", dockerImage))
	p.run("render FILES").output()
	p.equal(d.took(), "create create start start remove remove")
}

func TestDockerCleansUpAfterCtrlC(t *testing.T) {
	for _, during := range []string{"create", "start", "call"} {
		t.Run(during, func(t *testing.T) {
			p := newProject(t)
			reached, interrupted := make(chan struct{}), make(chan struct{})
			d := p.daemon(func(*call) { close(reached); <-t.Context().Done() }, dockerImage)
			d.before = func(verb string) {
				if verb == during {
					close(reached)
					<-interrupted
				}
			}
			if during != "call" {
				d.function = func(*call) { <-t.Context().Done() }
			}
			p.write("functions.yaml", functionDocument("fn", dockerImage))
			in := p.run("render FILES").start()
			<-reached
			p.must(in.cmd.Process.Signal(os.Interrupt))
			close(interrupted)
			in.fails()
			p.contains(d.took(), "create", "remove")
		})
	}
}

func TestDockerReportsACrash(t *testing.T) {
	p := newProject(t)
	var d *daemon
	d = p.daemon(func(*call) {
		d.mu.Lock()
		d.containers[0].end(2)
		d.mu.Unlock()
		<-t.Context().Done()
	}, dockerImage)
	p.write("functions.yaml", functionDocument("fn", dockerImage))
	p.run("render FILES").fails(`function "fn" stopped: exit status 2`, "last words")
	p.equal(d.took(), "create start remove")
}

func TestDockerRunsAnotherEngine(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("elsewhere the engine calls host.docker.internal, which only a real container resolves")
	}
	p := newProject(t, everything)
	d := p.daemon(nil)
	p.equal(p.run("composition render FILES -rc --crossplane-version v2.4.0").output(), p.golden("current.yaml"))
	p.equal(d.took(), "pull create start remove")
	p.check(d.container(0).config, h.Has("Image", "xpkg.crossplane.io/crossplane/crossplane:v2.4.0"), h.Has("HostConfig.NetworkMode", "host"))
}

func TestRealDocker(t *testing.T) {
	host, image := os.Getenv("STILLPLANE_DOCKER_HOST"), os.Getenv("STILLPLANE_DOCKER_IMAGE")
	if host == "" || image == "" {
		t.Skip("set STILLPLANE_DOCKER_HOST to a Docker daemon, and STILLPLANE_DOCKER_IMAGE to an image of function-auto-ready")
	}
	p := newProject(t)
	p.write("composition.yaml", compositionFile+secondStep)
	p.env = append(p.env, "DOCKER_HOST="+host)
	name := "stillplane-test-" + strings.ToLower(rand.Text())
	address, _ := serve(t, oneWidget)
	p.write("functions.yaml", running("fn", address)+functionDocument("other", image, "runtime-docker-name: "+name))
	p.write("observed.yaml", strings.Replace(liveWidget, "{id: i-1}", `{conditions: [{type: Ready, status: "True"}]}`, 1))
	p.check(p.run("render FILES -o observed.yaml --verbose --timeout 5m").documents("(Docker runtime)")[0], h.Ready)

	docker, err := client.New(client.WithHost(host))
	p.must(err)
	if _, err := docker.ContainerInspect(t.Context(), name, client.ContainerInspectOptions{}); !errdefs.IsNotFound(err) {
		t.Errorf("the container was not removed: %v", err)
	}
	p.must(docker.Close())
}
