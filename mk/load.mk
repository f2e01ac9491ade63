# `make load-tools`: clients for a server, and a back end that only takes a GPU's time. See
# docs/deployment.md.
$(BUILD)/load_clients: $(call objects_of,bench/load_clients.c src/base/buffer.c)
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -o $@ $^ -lm

$(BUILD)/liblathe-paced.so: $(BUILD)/obj/tests/scripted/paced_backend.o $(BUILD)/liblathe.a
	@$(CC) $(LDFLAGS) $(SANITIZE_FLAGS) -shared -o $@ $^ $(CORE_LIBS)

.PHONY: load-tools
load-tools: $(BUILD)/lathe $(BUILD)/load_clients $(BUILD)/liblathe-paced.so
test-programs: load-tools
