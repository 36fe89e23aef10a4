# The checks of deploy/. What they download is fetched first; they then run in a network namespace with no route out.
.PHONY: test-cluster test-image test-kubernetes

# Runs the command that follows with only a loopback interface. Whatever it starts ends with it.
ISOLATED = OUTER_NETWORK="$$(readlink /proc/self/ns/net)" \
	unshare $(if $(filter 0,$(shell id -u)),,--user --map-root-user) --net --pid --kill-child --mount-proc sh -c 'ip link set lo up && "$$@"' isolated

test-cluster: test-image test-kubernetes test-ray

# It takes root to build the image, and to run it as its own user.
test-image: setup
	PYTHONPATH=.:tests $(BIN)/python -m support.cluster.image
	$(ISOLATED) $(BIN)/pytest deploy/tests/test_install_step.py deploy/tests/test_image.py $(FLAGS)

test-kubernetes: setup
	PYTHONPATH=.:tests $(BIN)/python -m support.cluster.tools
	$(ISOLATED) $(BIN)/pytest deploy/tests/kubernetes $(FLAGS)
