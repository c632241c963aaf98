package devplane

import "context"

// RestartControllerManager has the garbage collector find new kinds now, which
// it would otherwise do within 30 s.
func (p *Plane) RestartControllerManager(ctx context.Context) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.manager.Stop(0); err != nil {
		return err
	}
	return p.startControllerManager(ctx)
}
