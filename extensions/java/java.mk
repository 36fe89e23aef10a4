.PHONY: java

# Debian's libjna-java puts it here.
JNA ?= /usr/share/java/jna.jar
JAVA_BUILD ?= build/java

# Writes despina.jar.
java:
	@test -f '$(JNA)' || { echo 'The Java library needs JNA: apt install libjna-java, or set JNA to its jar.'; exit 1; }
	rm -rf '$(JAVA_BUILD)/classes'
	javac --release 17 -encoding UTF-8 -Xlint:all,-path -cp '$(JNA)' -d '$(JAVA_BUILD)/classes' extensions/java/src/despina/*.java
	jar --create --file '$(JAVA_BUILD)/despina.jar' -C '$(JAVA_BUILD)/classes' .
