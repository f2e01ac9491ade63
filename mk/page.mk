# The chat page's files, as rows of the table in src/server/page.c.
PAGE_FILES := $(sort $(wildcard src/server/page/*))
PAGE_USERS := $(BUILD)/obj/src/server/page.o $(TIDY)/src/server/page.c.passed

# The folder's own time changes when a file is removed.
$(BUILD)/obj/page_files.inc: $(PAGE_FILES) src/server/page/.
	@mkdir -p $(@D)
	@for file in $(PAGE_FILES); do \
		echo "{\"$${file##*/}\", $$(wc -c <$$file), (const unsigned char[]){"; \
		od -An -v -tu1 $$file | sed 's/[0-9][0-9]*/&,/g'; \
		echo "}},"; \
	done >$@.partial
	@mv $@.partial $@

$(PAGE_USERS): $(BUILD)/obj/page_files.inc
$(PAGE_USERS): C_FLAGS += -I$(BUILD)/obj
