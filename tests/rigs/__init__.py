"""What the tests run on: a scripted model, tiny real models, a loopback Hub and a terminal."""
