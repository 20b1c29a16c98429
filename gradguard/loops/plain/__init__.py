"""The loop `loss.backward(); optimizer.step()`, which gives the guard nothing to run again."""
