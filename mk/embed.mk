# Folders whose files are built into the program, as rows of a table of base/embedded_file.h.
# The arguments are the table's name, the folder, and the source that includes the table.
define embed_folder
# The folder's own time changes when a file is removed.
$(BUILD)/obj/$(1).inc: $(sort $(wildcard $(2)/*)) $(2)/.
$(BUILD)/obj/$(3).o $(TIDY)/$(3).c.passed: $(BUILD)/obj/$(1).inc
$(BUILD)/obj/$(3).o $(TIDY)/$(3).c.passed: C_FLAGS += -I$(BUILD)/obj
endef
$(eval $(call embed_folder,page_files,src/server/page,src/server/page))
$(eval $(call embed_folder,renderer_files,src/text/chat/renderers,src/text/chat/renderers))

$(BUILD)/obj/page_files.inc $(BUILD)/obj/renderer_files.inc:
	@mkdir -p $(@D)
	@for file in $(filter-out %/.,$^); do \
		echo "{\"$${file##*/}\", $$(wc -c <$$file), (const unsigned char[]){"; \
		od -An -v -tu1 $$file | sed 's/[0-9][0-9]*/&,/g'; \
		echo "}},"; \
	done >$@.partial
	@mv $@.partial $@
